"""Stored runs as the configs and the code of new ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.config_store import ConfigStore

from runner.config.arguments import key_of
from runner.config.keys import Config, ours, setting, with_ours
from runner.directory.names import CODE
from runner.directory.record import Origin, read_origin
from runner.errors import RunnerError
from runner.front_ends.stored_runs import STORED, defaults_around, prepared
from runner.results import StoredRun
from runner.snapshot.sources import Sources
from runner.spelling import KEY

GROUP = "rerun_of"
"""The config group whose options are the runs' own configs."""
_OF_ONE_COMMAND = ("resume", "overwrite", "code", "directory.root", "directory.mirror")


@dataclass(frozen=True)
class Rerun:
    folder: Path
    origin: Origin

    def sources(self, today: Sources, settings: Config) -> Sources:
        if settings["code"] == "current":
            return today
        if not self.folder.exists():
            raise RunnerError(f"{self.folder} is gone, and its code with it.")
        return replace(today, sweep_copy=self.folder / CODE)

    def command(self, overrides: list[str]) -> list[str]:
        """What one would type for the new run, which gives its folder a name."""
        own = [each for each in overrides if key_of(each) != GROUP]
        dropped = {*map(key_of, own), *(f"{KEY}{key}" for key in _OF_ONE_COMMAND)}
        first = self.origin.record
        return [*(each for each in (first and first.command) or () if key_of(each) not in dropped), *own]


def _as_it_ran(template: Config, run: StoredRun, is_copy: bool) -> Config:
    """With the seed that was drawn. A copy has the run's number of threads too, on which its bits depend."""
    settings, threads = ours(template), (run.record.hardware or {}).get("threads")
    if settings.get("seed") is None:
        template = with_ours(template, seed=setting(run.params, "seed"))
    if is_copy and threads and settings.get("device", {}).get("threads") == "auto":
        template = with_ours(template, device=settings["device"] | {"threads": threads})
    return template


def register(
    runs: Sequence[StoredRun], overrides: list[str], project: Path, is_copy: bool
) -> tuple[dict[str, Rerun], list[str]]:
    """Makes `STORED` a primary config that sweeps over the runs. Gives them by option, and the overrides to apply."""
    found: dict[str, Rerun] = {}
    for run in runs:
        name = f"run-{run.id[:8]}" + f"-{len(found)}" * (f"run-{run.id[:8]}" in found)
        template, chosen, kept = prepared(run, overrides, project)
        ConfigStore.instance().store(name, _as_it_ran(template, run, is_copy), GROUP, "_global_")
        origin = read_origin(run.dir)
        found[name] = Rerun(run.dir.absolute(), replace(origin, record=origin.record or run.record))
    defaults = [*defaults_around({GROUP: next(iter(found))}, template, chosen), "_self_"]
    grid = {"hydra": {"sweeper": {"params": {GROUP: ",".join(found)}}}}
    ConfigStore.instance().store(STORED, {"defaults": defaults, **(grid if len(found) > 1 else {})})
    return found, kept
