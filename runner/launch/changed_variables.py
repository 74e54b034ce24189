"""Refusals for a variable of the environment that has another value than it had for a stored run."""

import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from runner.config.arguments import quote
from runner.config.keys import Config, leaves, setting
from runner.config.resolving import variables_read
from runner.config.sameness import spelt
from runner.config.secrets import looks_secret, mask
from runner.config.variables import Variables, digests_in, may_be_secret
from runner.directory.record import RunRecord
from runner.errors import RunnerError
from runner.launch.spec import RunSpec
from runner.spelling import KEY


def doubtful(params: dict[str, Any]) -> set[str]:
    """The variables in a run's identity that their user may think of as secrets."""
    named = ((key.rpartition(".")[2], name) for key, value in params.items() for name in digests_in(value))
    return {name for key, name in named if may_be_secret(name) or looks_secret(key)}


def unknown_values(record: RunRecord, params: dict[str, Any]) -> list[str]:
    """Those variables in `params` that a release kept nothing of, as their names look like those of secrets."""
    names = digests_in(params) if "secrets_by_name" in record.migrated else {}
    return [name for name in names if mask(name) in spelt(record.params)]


def _overrides(template: Config, names: Iterable[str], resolver: str) -> str:
    call = re.compile(rf"\$\{{\s*oc\.env:\s*({'|'.join(map(re.escape, names))})\s*(,[^{{}}]*)?\}}")
    new = r"${secret:\1}" if resolver == "secret" else r"\g<0>"
    entries = ((key, text) for key, text in leaves(template) if isinstance(text, str) and call.search(text))
    words = [f"{key}={quote(call.sub(new, text))}" for key, text in entries]
    return shlex.join(word.replace("'", '"') if '"' not in word else word for word in words) or f"${{{resolver}:NAME}}"


def which_is_it(folder: Path, names: Collection[str], template: Config) -> RunnerError:
    return RunnerError(
        f"{folder} differs only in the value of {', '.join(names)}. Is that a secret, or a setting?\n"
        f"  A secret, so go on with it. Add this, here or in the config: {_overrides(template, names, 'secret')}\n"
        f"  A setting, so train a new run. Add this once: {KEY}resume=false"
    )


def check_variables(folder: Path, record: RunRecord, spec: RunSpec) -> None:
    """For a job that takes a stored run's own config, where a variable is only a reference."""
    if not digests_in(record.params):
        return
    template, stored = spec.template, digests_in(spec.rules.settled(record.params))
    today, read = Variables(setting(record.params, "entry"), spec.sources.project), variables_read(template)
    typed = re.findall(r"oc\.env:\s*(\w+)", " ".join(spec.overrides)) if spec.resumes else []
    if names := [name for name in stored if name in read and name not in typed and today.digest(name) != stored[name]]:
        raise RunnerError(
            f"{folder} was made with another value of {', '.join(names)} in the environment. Set it as it was, or:\n"
            f"  If it is a secret that you have changed, add {_overrides(template, names, 'secret')}\n"
            f"  If it is a setting, and you want today's value, add {_overrides(template, names, 'oc.env')}"
        )
