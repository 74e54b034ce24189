"""The `directory.ignore` and `directory.assume` that hold for an experiment's runs today."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.config.keys import SECTIONS, ours, prefix_in
from runner.config.sameness import Rules
from runner.results.stored_run import StoredRun

_CONFIG_FILES = (".yaml", ".yml")


def _files(run: StoredRun) -> Iterator[Path]:
    """Today's versions of the config files that the run was composed from, as far as its record tells."""
    project, choices = Path() if run.view else run.dir.resolve() / str(run.record.project), run.record.choices
    chosen = [f"{group.partition('@')[0]}/{option}" for group, option in ({"exp": run.record.exp} | choices).items()]
    for folder in run.record.configs or ["configs"]:
        for name in (run.record.config_name or "config", *chosen):
            yield from filter(
                os.path.isfile, (project / folder / f"{name.removesuffix('.yaml')}{end}" for end in _CONFIG_FILES)
            )


def _written(path: Path, adopted: bool) -> Any:
    text = path.read_text("utf-8-sig")
    if "ignore" not in text and "assume" not in text:
        return None
    from runner.config import yaml_text  # Its reading of numbers such as 1e-3 is the run's.

    tree = yaml_text.load(text)
    if adopted:
        tree = tree.get(SECTIONS[1]) or tree.get(SECTIONS[0]) or {}
    return tree if path.parent.name == "directory" else tree.get("directory")


def _rules(run: StoredRun) -> Rules:
    """Those that the newest run was started with, and those that the project's files have gained since."""
    ignore: list[str] = []
    assume: dict[str, Any] = {}
    readers = [lambda: ours(run.config).get("directory")] * bool(run.record.has_rules)
    for read in (*readers, *(lambda path=path: _written(path, bool(prefix_in(run.params))) for path in _files(run))):  # type: ignore[misc]
        try:
            rules = Rules.of(read())
        except Exception:  # A run refuses such a file, with the cause.
            continue
        ignore, assume = [*ignore, *rules.ignore], assume | rules.assume
    return Rules(tuple(dict.fromkeys(ignore)), assume)


def settled(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """The runs, with parameters that are the same where the rules say that the runs are."""
    newest = {(run.name, run.record.exp): run for run in runs}
    rules = {key: _rules(run) for key, run in newest.items()}
    return [
        run.with_params(own.settled(run.params)) if own else run
        for run, own in ((run, rules[run.name, run.record.exp]) for run in runs)
    ]
