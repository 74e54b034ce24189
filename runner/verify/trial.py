"""One short run in a scratch folder, in as many processes as it has kills, and one."""

import dataclasses
import itertools
import os
import signal
import socket
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from runner.config.keys import COMMAND_KEYS, ours
from runner.config.template import literal
from runner.device.options import like_before
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.launch.attempt import launch
from runner.launch.spec import Outcome, RunSpec
from runner.position import Position
from runner.results import load_run
from runner.spelling import GROUP
from runner.sweep.child import Child, safe_start_method
from runner.verify.probe import Boundary, Limits, Probe, read_trace


@dataclasses.dataclass
class Trial:
    boundaries: list[Boundary]
    rows: list[dict[str, Any]]
    result: Any
    error: str | None
    elastic: bool = False

    def at(self, position: Position) -> Boundary | None:
        """What an iteration left, the last time that it ran."""
        return next((b for b in reversed(self.boundaries) if b.position == position and not b.restored), None)


def _hardware_so_far(scratch: Path) -> dict[str, Any] | None:
    """What the trials beside this one ran on. Two models of card would differ through no fault of the experiment."""
    records = (read_record(run) for run in sorted(scratch.glob("*/run")))
    return next((record.hardware for record in records if record and record.hardware), None)


def _scratch_spec(spec: RunSpec, folder: Path, workers: int, probe: Probe) -> RunSpec:
    template = ours(spec.template) | COMMAND_KEYS
    template["seed"] = template["seed"] or 0
    template["name"] = "run"
    template["directory"] = {"_target_": "runner.directory.Named", "root": literal(str(folder))}
    template["snapshot"] = {"_target_": "runner.snapshot.Nothing"}
    template["logger"] = {}
    template["device"] = like_before(template["device"], _hardware_so_far(folder.parent))
    template["diagnostics"] = template["diagnostics"] | {"enabled": False, "hang_seconds": None}
    if "num_workers" in template["loader"]:
        template["loader"] = template["loader"] | {"num_workers": workers}
    if "on_inexact" in template["checkpoint"]:
        template["checkpoint"] = template["checkpoint"] | {"on_inexact": "refuse"}
    if template["checkpoint"]["_target_"] == "runner.checkpoint.Nothing":
        raise RunnerError(f"{GROUP}checkpoint=none saves nothing, so there is no resume to verify. Leave it out.")
    return spec.with_settings(**template).but(resumes=None, names_near_matches=False, quiet=True, probe=probe)


def _as_rank(spec: RunSpec, place: dict[str, str]) -> Outcome:
    os.environ.update(place)
    return launch(spec)


def _places(count: int) -> list[dict[str, str]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)] if count > 1 else [{}]


def _processes(specs: list[RunSpec]) -> Outcome | int:
    """How rank 0 has ended."""
    method = safe_start_method()
    children = [Child(method, _as_rank, spec, place) for spec, place in zip(specs, _places(len(specs)), strict=True)]
    try:
        while not children[0].done():
            wait([children[0].waitable], 0.25)
    finally:
        for child in children:
            child.process.kill()
            child.process.join()
    return children[0].value or children[0].process.exitcode  # type: ignore[no-any-return]


def run_trial(
    spec: RunSpec, folder: Path, limits: Limits, workers: list[int], kills: bool = False, ranks: Sequence[int] = (1,)
) -> Trial:
    """Each start takes the next of `workers` and of `ranks`, in turn. What it gives is as rank 0 saw it."""
    folder.mkdir()
    trace, reached = folder / "trace", 0
    for count, size in zip(itertools.cycle(workers), itertools.cycle(ranks)):
        probes = [Probe(folder / f"trace{rank or ''}", limits, kills) for rank in range(size)]
        ended = _processes([_scratch_spec(spec, folder, count, probe) for probe in probes])
        before, reached = reached, sum(not each.restored and each.position[-1] > 0 for each in read_trace(trace))
        if ended != -signal.SIGKILL or not kills or reached == before:  # The last is a kill that was not ours.
            break
    if isinstance(ended, int):
        return Trial(read_trace(trace), [], None, f"its process ended with status {ended}")
    if ended.status == "refused" and not read_trace(trace):
        raise RunnerError(ended.message)
    run = load_run(folder / "run")
    error = ((run.record.error or {}).get("traceback") or ended.message or ended.status) if ended.code else None
    elastic = bool((run.record.saved_by or {}).get("elastic"))
    return Trial(read_trace(trace), list(run.metrics), run.result, error, elastic)
