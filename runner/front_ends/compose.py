"""The one call of `hydra.main`, and Hydra's errors in a few lines each."""

import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal import hydra as hydra_module
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config.keys import GROUPS, RUNNER_KEYS
from runner.config.resolving import REGISTER_EARLIER, register_resolvers
from runner.errors import RunnerError, suggest
from runner.front_ends.composed_once import ComposedOnce
from runner.front_ends.loaders import Loader
from runner.front_ends.source import SectionSource, TolerantSource
from runner.spelling import GROUP, KEY, PROGRAM

_LACKING = {
    "submitit": "needs the `slurm` extra. In a clone of the runner: pip install '.[slurm]'",
    "optuna": "needs hydra-optuna-sweeper. Install that, or take it out of the config and use the `search` command.",
}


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
    ours = {"ConfigLoaderImpl": functools.partial(loader, project=project), "Hydra": ComposedOnce}
    usual = {name: getattr(hydra_module, name) for name in ours}
    vars(hydra_module).update(ours)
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
        sys.argv = before[0]
        vars(hydra_module).update(usual)
        if before[1] is None:
            del os.environ["HYDRA_FULL_ERROR"]


def _explain(error: Exception, adopted: bool) -> str:
    message, cause = str(error).partition("\nConfig search path")[0].strip(), error.__cause__
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        for library, lack in _LACKING.items():
            if library in error.missing_cfg_file and option not in (error.options or ()) and group.startswith("hydra"):
                return f"{option} {lack}"
        if group == f"{GROUP}device" and (card := re.fullmatch(r"(?:gpu|cuda|(?=\d)):?(\d*)", option)):
            meant = f"{GROUP}device=cuda" + (card[1] and f" {KEY}device.gpus={card[1]}")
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
    if "INTERVAL_SWEEP" in message:
        return f"-m runs every point of a grid, and an interval has none. Search it: python {PROGRAM} search ..."
    unknown = re.match(r"Could not override '(.*?)'\.\nTo append to your config use (.*)", message)
    if unknown and adopted and unknown[1].partition(".")[0] in RUNNER_KEYS:
        typed = (GROUP if unknown[1] in GROUPS else KEY).text + unknown[2].removeprefix("+")
        return f"The config has no key {unknown[1]}. For the runner's, write {typed}\n  For a new one: {unknown[2]}"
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


class Refusal(BaseException):
    """A `RunnerError` on its way out through Hydra, which would print an `Exception` or turn it into a warning."""
