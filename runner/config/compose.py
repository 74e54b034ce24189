"""The one call of `hydra.main`, and Hydra's errors in a few lines each."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal import hydra as hydra_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.keys import RUNNER_KEYS
from runner.config.loaders import Loader
from runner.config.resolving import REGISTER_EARLIER, register_resolvers
from runner.config.source import SectionSource, TolerantSource
from runner.config.template import as_written
from runner.errors import RunnerError, suggest

_EXTRAS = {"submitit": "slurm", "optuna": "optuna"}


def run_hydra(
    task: Callable[[DictConfig], Any], argv: list[str], loader: type[Loader], project: Path, **options: Any
) -> None:
    """`argv` stands in for `sys.argv`, and `options` are those of `hydra.main`."""
    register_resolvers()
    Plugins.instance().register(TolerantSource)
    Plugins.instance().register(SectionSource)
    before = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv = argv
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Or Hydra prints every error itself, and exits with 1.
    usual, hydra_module.ConfigLoaderImpl = hydra_module.ConfigLoaderImpl, functools.partial(loader, project=project)  # type: ignore[misc, assignment]
    try:
        hydra.main(**options)(task)()
    except Refusal as refusal:
        raise RunnerError(str(refusal)) from None
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error.__cause__, RunnerError):
            raise error.__cause__ from None
        if before[1] == "1":
            raise
        raise RunnerError(_explain(error, loader.adopted)) from None
    finally:
        sys.argv, hydra_module.ConfigLoaderImpl = before[0], usual  # type: ignore[misc]
        if before[1] is None:
            del os.environ["HYDRA_FULL_ERROR"]


def _explain(error: Exception, adopted: bool) -> str:
    message, cause = str(error).partition("\nConfig search path")[0].strip(), error.__cause__
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        for library, extra in _EXTRAS.items():
            if library in error.missing_cfg_file and option not in (error.options or ()) and group.startswith("hydra"):
                return f"{option} needs the `{extra}` extra. In a clone of the runner: pip install '.[{extra}]'"
        if group == ("runner/device" if adopted else "device") and (
            card := re.fullmatch(r"(?:gpu|cuda|(?=\d)):?(\d*)", option)
        ):
            meant = "device=cuda" + (card[1] and f" device.gpus={card[1]}")
            return (
                f"There is no device named {option}. Did you mean {meant}? Available: {', '.join(error.options or ())}"
            )
        if error.options:
            lost = group == "exp" and not adopted and not os.path.isdir("configs/exp")
            where = f"\n  {os.getcwd()} has no configs/exp. Run from your project's folder." if lost else ""
            return f"There is no {group} named {option}. {suggest(option, error.options)}{where}"
        if group.startswith("exp/"):
            return f"{message}\n  In an experiment's defaults list, a group starts with a slash: /{group[4:]}: {option}"
        if not adopted and "Could not" in message:  # It may be a schema from the ConfigStore.
            return message + REGISTER_EARLIER
    unknown = re.match(r"Could not override '(.*?)'\.\nTo append to your config use (.*)", message)
    if unknown and isinstance(cause, OmegaConfBaseException) and isinstance(cause.parent_node, DictConfig):
        above = str(cause.full_key).removesuffix(str(cause.key))
        keys = [f"{above}{key!s}" for key in cause.parent_node if key != "hydra"] + (
            [] if above or adopted else ["exp"]
        )
        nodes = cause.parent_node.items_ex(resolve=False)
        homes = [key for key, node in nodes if key != "hydra" and isinstance(node, DictConfig) and cause.key in node]
        hint = f"Did you mean {above}{homes[0]!s}.{cause.key!s}?" if homes else suggest(str(cause.full_key), keys)
        return f"The config has no key {cause.full_key}. {hint}\n  To add it: {unknown[2]}"
    return "\n".join(filter(None, [message, str(cause) if cause and str(cause) not in message else ""]))


class CheckTypes(Callback):
    """Refuses text for a key that holds a number or a switch, which would fail much later or not at all."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        given = as_written(config.hydra.overrides.task)
        suspects = {}
        for override in OverridesParser.create().parse_overrides(given):
            key = override.key_or_group
            if override.is_add() or override.is_force_add() or override.is_delete():
                continue
            if key.partition(".")[0] in RUNNER_KEYS or key in config.hydra.runtime.choices:
                continue
            values = getattr(override.value(), "list", []) if override.is_sweep_override() else [override.value()]
            for value in values:
                if isinstance(value, str) and "${" not in value:
                    suspects[str(override.input_line)] = key, value
        if suspects:
            rest = [override for override in given if override not in suspects]
            loader = GlobalHydra.instance().config_loader()
            defaults = loader.load_configuration(config.hydra.job.config_name, rest, RunMode.MULTIRUN)
            for typed, (key, value) in suspects.items():
                default = OmegaConf.select(defaults, key, throw_on_resolution_failure=False)
                if isinstance(default, int | float):
                    kind = "true or false" if isinstance(default, bool) else "a number"
                    remedy = f"To insist: {shlex.quote(f'++{typed}')}"
                    raise Refusal(f"{key} is {kind} ({default} in the config), not {value!r}.\n  {remedy}")

    on_multirun_start = on_run_start


class Refusal(BaseException):
    """A `RunnerError` on its way out through Hydra, which would print an `Exception` or turn it into a warning."""
