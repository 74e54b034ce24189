"""A stored run's inputs, in a form that can be held against another run's."""

from collections.abc import Collection, Iterator
from typing import Any

from runner.config.keys import setting
from runner.directory.replacing import standing
from runner.inputs.changes import shown_name
from runner.inputs.record import CODE, FILE, PACKAGE, InputRecord
from runner.results.stored_run import StoredRun
from runner.snapshot.imports import RunCode

Facts = dict[tuple[str, str], str]
"""By an input's name and what is known of it. Two runs may have hashed different parts of one file, or none."""
WEIGHTS = "weights"
_SIZE, _VERSION = "bytes", "version"


def _facts(run: StoredRun) -> Iterator[tuple[str, str, str, str]]:
    folder = standing(run.dir)
    record = InputRecord(folder)
    own_code = set(map(str, RunCode(folder).files)) if record.entries else set()
    for name, entry in record.inputs():
        if name in own_code:
            continue
        if entry.kind == FILE:
            yield FILE, name, _SIZE, str(entry.size)
        if entry.digest:
            aspect = _VERSION if entry.kind == PACKAGE else f"{entry.kind} {entry.hashed}"
            yield entry.kind, shown_name(entry), aspect, entry.digest
    if digest := run.record.init_digest:
        yield WEIGHTS, f"init_from={setting(run.params, 'init_from')}", WEIGHTS, str(digest)


def input_facts(run: StoredRun) -> dict[str, Facts]:
    """Under `data`, `code` and `package`."""
    found: dict[str, Facts] = {"data": {}, CODE: {}, PACKAGE: {}}
    for kind, name, aspect, value in _facts(run):
        found.get(kind, found["data"])[name, aspect] = value
    return found


def _described(facts: Facts, names: Collection[str]) -> dict[str, str]:
    words: dict[str, list[str]] = {}
    for (name, aspect), value in facts.items():
        if name in names:
            word = f"{int(value):,} bytes" if aspect == _SIZE else value if aspect == _VERSION else value[:8]
            words.setdefault(name, []).append(word)
    return {name: ", ".join(each) for name, each in words.items()}


def input_difference(first: StoredRun, second: StoredRun) -> dict[str, dict[str, Any]] | None:
    """For each input that differs, what it was under `a` and `b`. Those that only one run has read come last.

    None if a run has no record.
    """
    sides = {"a": input_facts(first), "b": input_facts(second)}
    if not all(side[PACKAGE] for side in sides.values()):  # Any record has torch.
        return None
    a, b = (side["data"] | side[CODE] | side[PACKAGE] for side in sides.values())
    unequal = {key[0] for key, value in a.items() if b.get(key, value) != value}
    packages = {name for side in sides.values() for name, _ in side[PACKAGE]}
    alone = ({name for name, _ in a} ^ {name for name, _ in b}) - packages
    texts = {"a": _described(a, unequal | alone), "b": _described(b, unequal | alone)}
    return {
        name: {side: each[name] for side, each in texts.items() if name in each}
        for name in (*sorted(unequal), *sorted(alone))
    }
