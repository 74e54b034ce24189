"""Which text from the environment a run masks, and where."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.identity import parameters
from runner.config.keys import Config, ours
from runner.config.resolving import resolve, stored_form, variables_hidden
from runner.config.secrets import Secrets, mask, password_in
from runner.config.variables import Variables, may_be_secret
from runner.launch.changed_variables import doubtful


class Masks(NamedTuple):
    secrets: Secrets = Secrets()
    """Masked everywhere."""
    in_logs: Secrets = Secrets()
    """Those and all other text from the environment, for `run.log` and tracebacks."""


def masks_of(template: Config, project: Path) -> Masks:
    declared, read = variables_hidden(template)
    if not declared and not read:
        return Masks()
    stored = stored_form(template, project)
    variables, doubted = Variables(str(ours(stored)["entry"]), project), doubtful(parameters(stored, project))
    others = {name: variables.stand_in(name) for name in read}
    hidden = {name: others[name] for name in read if name in doubted or may_be_secret(name)}
    hidden |= {name: mask(name) for name in declared if name in os.environ}
    masks = {password: f"<password:{name}>" for name in hidden if (password := password_in(os.environ[name]))}
    masks |= {os.environ[name]: each for name, each in hidden.items()}
    in_logs = dict(_hidden_texts(resolve(template), stored)) | {os.environ[name]: others[name] for name in others}
    return Masks(Secrets(masks), Secrets(in_logs | masks))


def _hidden_texts(value: Any, stored: Any) -> Iterator[tuple[str, str]]:
    """Each text of the config that is stored otherwise. A resolver may have made it of a variable."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _hidden_texts(value[key], stored[key])
    elif isinstance(value, str) and value != stored:
        yield value, stored
