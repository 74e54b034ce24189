"""One row of facts for each run, as `ls`, `show` and the report give them."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from runner.position import describe
from runner.results.settings import Settings
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, printable_lines

INEXACT_MARK = "*"
INEXACT = "the run may differ from one that was never stopped"
NONFINITE_MARK = "!"


def inexact(run: StoredRun) -> list[str]:
    """The reasons why a resume of this run is known to differ."""
    return [str(reason) for reason in run.record.inexact]


def nonfinite(run: StoredRun) -> str:
    """Where NaN or an infinity first showed, if it did."""
    found = run.record.nonfinite
    return f"{found.get('name')} at step {found.get('step')}" if isinstance(found, dict) else ""


def stopped_by(run: StoredRun) -> str:
    return str(run.record.stopped_by or "")


def error_text(run: StoredRun) -> str:
    """The traceback of a failed run, which ends with its message."""
    if not (error := run.record.error):
        return ""
    summary, trace = f"{error.get('type')}: {error.get('message')}", str(error.get("traceback") or "")
    return trace if str(error.get("message")) in trace else f"{trace}\n{summary}".lstrip()


def has_diverged(run: StoredRun) -> bool:
    return bool(nonfinite(run)) or (isinstance(run.result, float) and not math.isfinite(run.result))


def marked_status(run: StoredRun) -> str:
    return run.status + INEXACT_MARK * bool(run.record.inexact) + NONFINITE_MARK * has_diverged(run)


def trouble(run: StoredRun) -> str:
    """In a line, why the run needs a look. Empty if it does not."""
    error = run.record.error or {}
    failure = f"{error.get('type')}: {error.get('message')}".strip().partition("\n")[0][:200] if error else "Failed"
    ending = {
        "failed": failure,
        "stopped": f"Stopped by {stopped_by(run)}" if stopped_by(run) else "Stopped",
        "died": "Its process ended without a word, as after SIGKILL or a node's failure",
    }
    reasons = [
        ending.get(run.status),
        nonfinite(run) and f"Not finite: {nonfinite(run)}",
        isinstance(run.result, float) and not math.isfinite(run.result) and f"Its result is {run.result}",
        inexact(run) and f"Not exact: {INEXACT}",
    ]
    return printable_lines(". ".join(reason for reason in reasons if isinstance(reason, str) and reason))


def explain_marks(runs: Sequence[StoredRun]) -> list[str]:
    marks = (
        (inexact, f"{INEXACT_MARK} Not exact: {INEXACT}. `python -m runner show RUN` says why."),
        (has_diverged, f"{NONFINITE_MARK} A value became NaN or infinite. `python -m runner show RUN` says where."),
    )
    return [text for applies, text in marks if any(map(applies, runs))]


def disk_size(run: StoredRun) -> int:
    """The bytes that its files take up. A hard link counts once, and no link is followed."""
    if run.view:
        return run.view.entry.size
    total, linked, pending = 0, set(), [os.fspath(run.dir)]
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                entries = list(listing)
        except OSError:
            continue
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif (stat := entry.stat(follow_symlinks=False)).st_ino not in linked:
                    total += stat.st_blocks * 512
                    if stat.st_nlink > 1:
                        linked.add(stat.st_ino)
            except OSError:  # A live run has just pruned a checkpoint.
                continue
    return total


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1000 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f}{unit}" if size < 10 and unit != "B" else f"{size:.0f}{unit}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{max(0.0, seconds):.{1 if seconds < 10 else 0}f}s"


def format_progress(run: StoredRun) -> str:
    step, total = run.record.step or 0, run.record.total
    if total is None and (position := run.record.position):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return describe(position, totals=True)
    return str(step) if total is None else f"{step}/{total}"


def facts(run: StoredRun) -> dict[str, Any]:
    """What `run.json` alone says, flat enough to filter and sort by."""
    times, best = run.record.times, run.best or {}
    return {
        "id": run.id,
        "dir": run.place,
        "name": run.name,
        "status": run.status,
        "step": run.record.step,
        "total": run.record.total,
        "monitor": best.get("monitor"),
        "best": best.get("score"),
        "result": run.result,
        "age": time.time() - times["created"] if times.get("created") is not None else None,
        "seconds": times.get("seconds"),
        "parent": (run.record.parent or {}).get("id"),
        "inexact": inexact(run),
    }


def remarks(run: StoredRun) -> dict[str, Any]:
    """What `--json` gives beside the facts. A parameter may have one of these names, and keeps it in a filter."""
    return {"tags": run.tags, "note": run.note} | {
        "nonfinite": run.record.nonfinite,
        "stopped_by": run.record.stopped_by,
    }


def headings(keys: Iterable[str], taken: Iterable[str]) -> list[str]:
    """A parameter that is called `size` or `n` must not pass for the column of that name."""
    reserved = set(taken)
    return [f"params.{key}" if key in reserved else key for key in keys]


def table(runs: Sequence[StoredRun], sizes: Sequence[int]) -> dict[str, list[Any]]:
    """The columns of `ls`, scores first. One that is empty throughout is left out."""
    rows = [facts(run) for run in runs]
    hashes = Counter(run.id[:8] for run in runs)
    monitors = {row["monitor"] for row in rows} - {None}
    before: dict[str, list[Any]] = {
        "run": [run.id[:8] if hashes[run.id[:8]] == 1 else run.place for run in runs],
        "result": [row["result"] for row in rows],
    }
    if len(monitors) == 1:
        before[f"best:{monitors.pop()}"] = [row["best"] for row in rows]
    else:
        before["best"] = [row["monitor"] and f"{row['monitor']}={cell(row['best'])}" for row in rows]
    before |= {"status": [marked_status(run) for run in runs], "name": [run.name for run in runs]}
    after: dict[str, list[Any]] = {
        "progress": [format_progress(run) for run in runs],
        "age": [format_duration(row["age"]) for row in rows],
        "size": [format_size(size) for size in sizes],
        "parent": [row["parent"] and row["parent"][:8] for row in rows],
        "tags": [", ".join(run.tags) or None for run in runs],
        "note": [run.note or None for run in runs],
    }
    before, after = (
        {name: values for name, values in part.items() if any(each is not None for each in values)}
        for part in (before, after)
    )
    settings = Settings(runs).columns
    return before | dict(zip(headings(settings, [*before, *after, *rows[0]]), settings.values(), strict=True)) | after
