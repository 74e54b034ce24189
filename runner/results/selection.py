"""The options that choose runs, shared by the commands that take many."""

import argparse
import json
import operator
import os
import re
from collections.abc import Sequence
from typing import Any

from runner.errors import RunnerError, require_choice, suggest
from runner.mirror.address import is_mirrored
from runner.mirror.copies import Want, records
from runner.results.listing import disk_size, facts
from runner.results.scanner import Scanner
from runner.results.scores import result_scores
from runner.results.search import find_runs, load_run
from runner.results.settings import Settings
from runner.results.shown import shown
from runner.results.stored_run import StoredRun
from runner.results.tables import printable, spell

STATUSES = ("queued", "running", "finished", "stopped", "paused", "failed", "died")
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="folders or mirrors that hold runs, or hashes (default: runs)"
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="TEST",
        help="keep runs that pass, as in lr=1e-3, 'best>0.9', model!=mlp or tag=paper; may be repeated",
    )


def add_status(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--status",
        dest="where",
        action="append",
        type="status={}".format,
        metavar="STATUS",
        help="keep runs with this status, or several, as in failed,died",
    )


def _column(runs: Sequence[StoredRun], key: str) -> list[list[Any]]:
    """Each run's values for a key. It has several when it has several tags, or an option beside a parameter."""
    if key == "size":
        return [[disk_size(run)] for run in runs]
    built_in = facts(runs[0])
    if key in built_in:
        return [[facts(run)[key]] for run in runs]
    known = {name for run in runs for name in run.params}
    name = key if key in known else key.removeprefix("params.")
    own = [[run.params.get(name)] if name in known else [] for run in runs]
    if key in ("tag", "tags"):
        return [[*values, *run.tags] for run, values in zip(runs, own, strict=True)]
    if key == "note":
        return [[*values, *filter(None, [run.note])] for run, values in zip(runs, own, strict=True)]
    settings, group = Settings(runs), name.replace("/", ".")
    if group in settings.groups:
        return [[option, *values] for option, values in zip(settings.options(group), own, strict=True)]
    if name not in known:
        keys = {*known, *built_in, *settings.groups, "size", "tag", "note"}
        raise RunnerError(printable(f"No run has the key {key}. {suggest(key, keys)}"))
    return own


def _number(value: Any) -> int | float | None:
    if isinstance(value, str):
        for kind in (int, float):  # int first: a 64-bit seed does not fit a float.
            try:
                return kind(value)
            except ValueError:
                continue
    return value if type(value) in (int, float) else None


def _equals(value: Any, text: str) -> bool:
    if spell(value) == text:
        return True
    if type(value) in (int, float):
        return bool(value == _number(text))
    if isinstance(value, list):  # [a,b] as Hydra takes it, with or without spaces and quotes.
        return re.sub(r"""[\s"']""", "", json.dumps(value, ensure_ascii=False)) == re.sub(r"""[\s"']""", "", text)
    return not isinstance(value, str) and spell(value) == text.lower()


def _passes(runs: Sequence[StoredRun], test: str) -> list[bool]:
    match = re.fullmatch(r"\s*([^\s<>=!]+)\s*(<=|>=|!=|==?|<|>)\s*(.*)", test, re.DOTALL)
    if not match:
        raise RunnerError(
            f"--where {printable(test)} is not a test. Write KEY=VALUE, or use one of != < <= > >= in quotes."
        )
    key, sign, text = match.groups()
    column = _column(runs, key) if runs else []
    if sign in _ORDER:
        if (bound := _number(text)) is None:
            raise RunnerError(f"--where {printable(test)}: {sign} needs a number on its right")
        return [any(type(each) in (int, float) and _ORDER[sign](each, bound) for each in values) for values in column]
    choices = [text, *text.split(",")] if not text.startswith("[") else [text]
    if key == "status":
        for status in choices[1:]:
            require_choice("status", status, STATUSES)

    def matches(run: StoredRun, values: list[Any]) -> bool:
        if key == "note" and text and text.casefold() in run.note.casefold():
            return True
        return any(_equals(value, choice) for value in values for choice in choices)

    return [matches(run, values) != (sign == "!=") for run, values in zip(runs, column, strict=True)]


def _find(path: str, want: Want | None, scanner: Scanner) -> list[StoredRun]:
    is_hash = re.fullmatch(r"[0-9a-f]{4,64}", path) and not os.path.lexists(path)
    return [load_run(path, scanner=scanner)] if is_hash else find_runs(path, want=want, scanner=scanner)


def check_are_local(paths: Sequence[str], command: str) -> None:
    for path in filter(is_mirrored, paths):
        raise RunnerError(printable(f"{path} is in a mirror, and {command} works on a run's folder. Name that."))


def chosen(paths: Sequence[str], tests: Sequence[str], want: Want | None, scanner: Scanner) -> list[StoredRun]:
    """The runs below any of `paths` that pass every test."""
    runs = [run for path in paths or ["runs"] for run in _find(path, want, scanner)]
    if len(paths) > 1:
        runs = list({run.dir.resolve(): run for run in runs}.values())
    verdicts = [_passes(runs, test) for test in tests]
    return [run for run, *passed in zip(runs, *verdicts, strict=True) if all(passed)]


def select(
    paths: Sequence[str], tests: Sequence[str], want: Want | None = records, queued: bool = False
) -> list[StoredRun]:
    """Those runs as they are to be shown."""
    return shown(chosen(paths, tests, want, Scanner(queued)))


def nothing_found(paths: Sequence[str], filtered: bool) -> str:
    place = printable(", ".join(paths or ["runs"]))
    return f"No run in {place} passes the filter." if filtered else f"No runs in {place}."


def sort(runs: Sequence[StoredRun], key: str, reverse: bool) -> list[StoredRun]:
    """Numbers, then text. Runs that lack the key, and NaN, come last in either direction."""
    column = _column(runs, key) if runs else []
    if key == "result":
        column = [
            values if score is None else [score] for values, score in zip(column, result_scores(runs), strict=True)
        ]
    pairs = [(next(iter(values), None), run) for values, run in zip(column, runs, strict=True)]
    known = [(value, run) for value, run in pairs if value is not None and value == value]
    known.sort(key=lambda p: (0, p[0]) if type(p[0]) in (int, float) else (1, spell(p[0])), reverse=reverse)
    return [run for _, run in known] + [run for value, run in pairs if value is None or value != value]
