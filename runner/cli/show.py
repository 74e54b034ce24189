"""`python -m runner show`: one run in full, or the difference between two."""

import argparse
import contextlib
import os
import sys
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import read_lasting
from runner.config.keys import leaves
from runner.directory.names import CHECKPOINTS, SHARDS, checkpoint_of
from runner.directory.replacing import standing
from runner.directory.rows import read_rows_backward
from runner.errors import DamagedError, RunnerError
from runner.logger import brief
from runner.mirror.copies import LINK, records
from runner.results import StoredRun, load_run
from runner.results.difference import changed, code_difference, environment
from runner.results.inputs import input_difference
from runner.results.listing import (
    INEXACT,
    disk_size,
    error_text,
    facts,
    format_duration,
    format_progress,
    format_size,
    inexact,
    marked_status,
    nonfinite,
    remarks,
    stopped_by,
)
from runner.results.parting import Parting, metrics_parting, weights_parting
from runner.results.scanner import Scanner
from runner.results.shown import shown
from runner.results.tables import cell, print_json, print_table, printable, printable_lines, spell
from runner.results.typed import beside, reproducing_command, rerunning_command, resuming_command

_RECENT_ROWS = 100_000
_MOST_INPUTS = 20
_MOST_NAMES = 3


def _lineage(run: StoredRun) -> list[dict[str, Any]]:
    """The run's parent, that run's parent, and so on."""
    ancestors: list[dict[str, Any]] = []
    while (link := run.record.parent) and all(link.get("id") != each["id"] for each in ancestors):
        folder = beside(run, str(link.get("dir")))
        ancestors.append({"id": link.get("id"), "dir": folder, "step": link.get("step"), "found": False})
        try:
            run = load_run(folder if run.view else os.path.abspath(folder), want=None)
        except RunnerError:
            break
        if run.id != link.get("id"):
            break
        ancestors[-1]["found"] = True
    return ancestors


def _last_metrics(run: StoredRun) -> dict[str, dict[str, Any]]:
    last: dict[str, dict[str, Any]] = {}
    for row in islice(read_rows_backward(standing(run.dir) / "metrics.jsonl"), _RECENT_ROWS):
        for key, value in row.items():  # Subtracting the known keys would walk them all for each row.
            if key not in last and key not in ("step", "time"):
                last[key] = {"value": value, "step": row.get("step")}
    return dict(sorted(last.items()))


def _checkpoints(run: StoredRun) -> list[dict[str, Any]]:
    files, lasting = [], set()
    try:
        lasting = {f"step-{step}" for step in read_lasting(run.dir / CHECKPOINTS)}
    except DamagedError as error:
        print(printable_lines(str(error)), file=sys.stderr)
    for name, file in (mirrored := run.view.checkpoints if run.view else {}).items():
        if name.count("/") == 1 and name.endswith(".pt"):
            path, target = Path(name), Path(file.seal).name if file.seal.startswith(LINK) else None
            size = sum(each.size for other, each in mirrored.items() if checkpoint_of(other) == path.name)
            files.append({"file": path.name, "size": size, "target": target, "kept": path.stem in lasting})
    for path in run.checkpoints.values():
        with contextlib.suppress(OSError):  # A live run may prune it meanwhile.
            target = os.readlink(path) if path.is_symlink() else None
            size = sum(each.stat().st_size for each in (path, *path.with_suffix(SHARDS).glob("*.pt")))
            files.append({"file": path.name, "size": size, "target": target, "kept": path.stem in lasting})
    return files


def _config(run: StoredRun) -> dict[str, Any]:
    try:
        return run.config
    except RunnerError as error:
        if run.has_begun:
            print(printable(f"{error}. Showing the run's parameters instead."), file=sys.stderr)
        return run.params


def _print_text(text: str, indent: str = "") -> None:
    for line in printable_lines(text).split("\n"):
        print(indent + line)


def _print_section(title: str, values: Mapping[str, str]) -> None:
    if values := {printable(key): printable(value) for key, value in values.items() if value}:
        width = max(map(len, values))
        print(printable(title), *(f"  {key:{width}}  {value}" for key, value in values.items()), "", sep="\n")


def _print_inexact(run: StoredRun, title: str) -> None:
    if reasons := inexact(run):
        print(f"{title}: {INEXACT}")
        _print_text("\n".join(reasons), "  ")
        print()


def _show_one(run: StoredRun, as_json: bool) -> None:
    about: dict[str, Any] = facts(run) | {
        "size": disk_size(run),
        "params": run.params,
        "config": _config(run),
        "lineage": _lineage(run),
        "checkpoints": _checkpoints(run),
        "metrics": _last_metrics(run),
        "environment": environment(run),
        "error": run.record.error,
        "command": reproducing_command(run),
        "rerun": rerunning_command(run),
        **remarks(run),
    }
    if as_json:
        print_json(about)
        return
    best, host, unit = run.best or {}, run.record.host, run.record.unit or "step"
    overview = {
        "hash": run.id[:8],
        "status": run.status + (f" on {host}, pid {run.record.pid}" if run.status == "running" else ""),
        "Slurm job": (run.record.job or "") if run.status == "queued" else "",
        "stopped by": stopped_by(run),
        "not finite": nonfinite(run),
        "rerun of": (run.record.rerun_of or "")[:8],
        "progress": format_progress(run) + (f" {unit}s" if format_progress(run)[:1].isdigit() else ""),
        "best": f"{best.get('monitor')}={cell(best['score'])} at {unit} {best.get('step')}" if best else "",
        "result": cell(run.result),
        "age": format_duration(about["age"]),
        "run time": format_duration(about["seconds"]),
        "size": format_size(about["size"]),
        "tags": ", ".join(run.tags),
        "note": run.note,
    }
    _print_section(run.place, overview)
    _print_inexact(run, "Not exact")
    _print_section("Config", {key: spell(value) or '""' for key, value in leaves(about["config"])})
    _print_section("Environment", {key: cell(value) for key, value in about["environment"].items()})
    _print_section(
        "Continues",
        {
            str(each["id"])[:8]: f"from step {each['step']} of {each['dir']}"
            + ("" if each["found"] else " (no longer there)")
            for each in about["lineage"]
        },
    )
    _print_section(
        "Checkpoints",
        {
            each["file"]: f"-> {each['target']}"
            if each["target"]
            else format_size(each["size"]) + ", kept for good" * each["kept"]
            for each in about["checkpoints"]
        },
    )
    _print_section(
        "Last metrics",
        {key: f"{cell(brief(each['value']))} at {unit} {each['step']}" for key, each in about["metrics"].items()},
    )
    if error := error_text(run):
        print("Error")
        _print_text(error, "  ")
        print()
    commands = {"reproduce": about["command"], "rerun": about["rerun"], "resume": resuming_command(run)}
    _print_section("Commands", {name: command or "" for name, command in commands.items()})


def _print_inputs(inputs: dict[str, dict[str, Any]] | None) -> None:
    if inputs is None:
        print("The inputs cannot be compared: they were not recorded for both runs.")
    elif not inputs:
        print("The inputs are the same.")
    else:
        rows = [[name, *(values.get(side, "(not read)") for side in "ab")] for name, values in inputs.items()]
        print_table(["inputs", "a", "b"], rows[:_MOST_INPUTS])
        if len(rows) > _MOST_INPUTS:
            print(f"And {len(rows) - _MOST_INPUTS:,} more. --json lists them all.")
    print()


def _about_parting(what: str, parting: Parting, lack: str) -> str:
    step, names, same_at = parting
    if step is None and same_at is None:
        return f"The {what} cannot be compared: {lack}."
    if step is None:
        return f"The {what} are the same at every step that both runs have, up to step {same_at}."
    listed = ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    before = "There is no earlier step to compare." if same_at is None else f"They are the same at step {same_at}."
    return f"The {what} first differ at step {step}: {listed}. {before}"


def _show_two(first: StoredRun, second: StoredRun, as_json: bool) -> None:
    sections = {
        "config": changed(dict(leaves(_config(first))), dict(leaves(_config(second)))),
        "environment": changed(environment(first), environment(second)),
    }
    code = code_difference(first, second)
    inputs = input_difference(first, second)
    metrics, weights = metrics_parting(first, second), weights_parting(first, second)
    if as_json:
        partings = {"metrics": metrics._asdict(), "weights": weights._asdict()}
        print_json({"a": facts(first), "b": facts(second), **sections, "inputs": inputs, **partings, "code": code})
        return
    print_table(
        ["", "run", "status", "progress", "result"],
        [
            [side, run.place, marked_status(run), format_progress(run), run.result]
            for side, run in (("a", first), ("b", second))
        ],
    )
    print()
    _print_inexact(first, "a is not exact")
    _print_inexact(second, "b is not exact")
    for title, changes in sections.items():
        rows = [
            [key, *(spell(values[side]) if side in values else "(unset)" for side in "ab")]
            for key, values in changes.items()
        ]
        if rows:
            print_table([title, "a", "b"], rows)
        else:
            print(f"The {title} is the same.")
        print()
    _print_inputs(inputs)
    _print_text(_about_parting("metrics", metrics, "the runs have logged nothing under the same name and step"))
    lack = (
        "they are in a mirror" if first.view or second.view else "the runs have kept no whole weights of the same step"
    )
    _print_text(_about_parting("weights", weights, lack))
    print()
    if code is None:
        print("The code cannot be compared: it was not saved with both runs.")
    else:
        _print_text("\n".join(code.values()) or "The code is the same.")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner show", description="Show a run, or how two runs differ in config, inputs, results and code."
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder, or the start of its hash")
    parser.add_argument("other", nargs="?", metavar="OTHER", help="a second run")
    parser.add_argument("--root", default="runs", help="where hashes are looked up (default: runs)")
    parser.add_argument("--json", action="store_true", help="print a JSON object")
    args = parser.parse_intermixed_args(argv)

    names, scanner = [each for each in (args.run, args.other) if each is not None], Scanner(queued=True)
    run, *other = shown([load_run(each, args.root, want=records, scanner=scanner) for each in names])
    if other:
        _show_two(run, other[0], args.json)
    else:
        _show_one(run, args.json)
    return 0
