"""Sweeps: the launchers, the frozen copy that their jobs run, and the closing table."""

import contextlib

from hydra.core.plugins import Plugins


def register_launchers() -> None:
    """Hydra accepts only launchers named `hydra_plugins.*`, so ours go by such a name. So does our sweeper."""
    from runner.sweep.local import Local

    classes = Plugins.instance().class_name_to_class
    classes["hydra_plugins.exact_runner.Local"] = Local
    with contextlib.suppress(ImportError):
        from runner.sweep.slurm import Slurm

        classes["hydra_plugins.exact_runner.Slurm"] = Slurm
    with contextlib.suppress(ImportError):
        from runner.sweep.optuna_plugin import Search

        classes["hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"] = Search


def use_sweeper(sweeper: type) -> None:
    """In the place of Hydra's basic one."""
    Plugins.instance().class_name_to_class["hydra._internal.core_plugins.basic_sweeper.BasicSweeper"] = sweeper
