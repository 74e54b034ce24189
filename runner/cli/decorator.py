"""`@runner.main`, in the place of `@hydra.main`."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import hydra
from omegaconf import DictConfig

from runner import cli
from runner.front_ends.script import Script, is_reloading, reached
from runner.process.start import fix_hash_seed
from runner.spelling import spell_for_script


def main(*arguments: Any, **keywords: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Takes `config_path`, `config_name` and `version_base`, as `hydra.main` does.

    The function takes `cfg`, and may take `run` after it.
    """
    options = dict(inspect.signature(hydra.main).bind(*arguments, **keywords).arguments)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def decorated(cfg_passthrough: DictConfig | None = None, *rest: Any, **named: Any) -> Any:
            if cfg_passthrough is not None:
                return function(cfg_passthrough, *rest, **named)
            if is_reloading():
                reached(function)
            script, argv = Script.of(function, options), sys.argv[1:]
            only_reads = argv[:1] and argv[0] in cli.COMMANDS and argv[0] not in cli.RUN_THE_FUNCTION
            if script.takes_run and script.main and not only_reads:
                fix_hash_seed()
            spell_for_script(script.program)
            if status := cli.main(argv, script):
                sys.exit(status)
            return None

        return decorated

    return decorate
