"""One short run in a scratch folder, in as many processes as it has kills."""

import dataclasses
import signal
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from runner.config.identity import COMMAND_KEYS
from runner.config.template import literal
from runner.errors import RunnerError
from runner.launch.attempt import launch
from runner.launch.job import Job, Outcome
from runner.results import load_run
from runner.sweep.child import Child, safe_start_method
from runner.verify.probe import Boundary, Probe, read_trace


@dataclasses.dataclass
class Trial:
    boundaries: list[Boundary]
    rows: list[dict[str, Any]]
    result: Any
    error: str | None

    def at(self, step: int) -> Boundary | None:
        """What an iteration left, the last time that it ran."""
        return next((each for each in reversed(self.boundaries) if each.step == step and not each.restored), None)


def _scratch_job(job: Job, folder: Path, workers: int, probe: Probe) -> Job:
    template = job.template | COMMAND_KEYS
    template["seed"] = template["seed"] or 0
    template["name"] = "run"
    template["directory"] = {"_target_": "runner.directory.Named", "root": literal(str(folder))}
    template["snapshot"] = {"_target_": "runner.snapshot.Nothing"}
    template["logger"] = {}
    template["diagnostics"] = template["diagnostics"] | {"enabled": False}
    if "num_workers" in template["loader"]:
        template["loader"] = template["loader"] | {"num_workers": workers}
    if template["checkpoint"]["_target_"] == "runner.checkpoint.Nothing":
        raise RunnerError("checkpoint=none saves nothing, so there is no resume to verify. Leave it out.")
    return dataclasses.replace(job, template=template, stored=None, quiet=True, probe=probe)


def _process(job: Job) -> Outcome | int:
    child = Child(safe_start_method(), launch, job)
    try:
        while not child.done():
            wait([child.waitable], 0.25)
    finally:
        child.process.kill()
        child.process.join()
    return child.value or child.process.exitcode  # type: ignore[no-any-return]


def run_trial(job: Job, folder: Path, limit: int | None, workers: list[int], kills: list[int]) -> Trial:
    """Each process takes the next of `workers`, in turn."""
    folder.mkdir()
    trace = folder / "trace"
    for number, kill in enumerate([*kills, None]):
        ended = _process(_scratch_job(job, folder, workers[number % len(workers)], Probe(trace, limit, kill)))
        if ended != -signal.SIGKILL or kill is None:
            break
    if isinstance(ended, int):
        return Trial(read_trace(trace), [], None, f"its process ended with status {ended}")
    if ended.status == "refused" and not read_trace(trace):
        raise RunnerError(ended.message)
    run = load_run(folder / "run")
    error = ((run.record.get("error") or {}).get("traceback") or ended.message or ended.status) if ended.code else None
    return Trial(read_trace(trace), list(run.metrics), run.result, error)
