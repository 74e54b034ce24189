"""Stored runs whose config is a job's in all that counts, or nearly so."""

import contextlib
import json
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps
from runner.config import yaml_text
from runner.config.arguments import key_of, quote
from runner.config.concealing import Concealer
from runner.config.keys import Config, seed_keys
from runner.config.sameness import spelt
from runner.directory.names import CHECKPOINTS
from runner.directory.record import RunRecord, read_origin, read_record
from runner.errors import RunnerError
from runner.launch.spec import ABSENT, Differences, RunSpec
from runner.spelling import KEY, PROGRAM

_MOST_KEYS, _MOST_LOOKS = 6, 200
_LENGTH = re.compile(r"(^|[._])(epochs?|steps|iters|iterations|timesteps)$")
_NO_LENGTH = re.compile(r"warm|accum|log|eval|val|save|decay|start|every|per_|patience")
_NO_MATTER = re.compile(r"workers|pin_memory|prefetch|verbose|progress|(log|print)_(every|freq|interval)")


@dataclass
class Match:
    folder: Path
    record: RunRecord
    template: Config


class Nearby:
    """The runs in one folder that began from `parent`, or from none."""

    def __init__(self, spec: RunSpec, home: Path, parent: tuple[Any, ...] | None) -> None:
        self._spec, self._home, self._parent = spec, home, parent

    def _near(self, most: int) -> Iterator[tuple[Path, Differences]]:
        """The folders whose runs differ in one value, or else in having or lacking keys, in `most` keys in all."""
        for name, params in self._spec.neighbours.params(self._home).items():
            found = self._spec.differences(params, most_values=min(most, 1))
            if found is not None and len(found) <= most and (len(found) == 1 or all(map(_is_new_key, found.values()))):
                yield self._home / name, found

    def _opened(self, folder: Path) -> Match | None:
        with contextlib.suppress(RunnerError, OSError):
            record = read_record(folder)
            link: Any = (record and record.parent) or {}
            if record and (tuple(link[key] for key in ("id", "step", "ranks") if key in link) or None) == self._parent:
                return Match(folder, record, yaml_text.load(read_origin(folder).template or ""))
        return None

    def same(self) -> list[Match]:
        """The runs that count as the job's. First comes the one that has got furthest, and then the most alike."""

        spec = self._spec

        def merit(match: Match) -> tuple[Any, ...]:
            status, alike = match.record.status, match.record.params == spec.as_json(spec.params)
            step = 0 if status == "finished" else next(iter(saved_steps(match.folder / CHECKPOINTS)), -1)
            return status == "finished", status == "running", step, alike, -match.record.times["created"]

        found = filter(None, (self._opened(folder) for folder, _ in self._near(0)))
        same = (each for each in found if spec.is_same_run(each.record.name, each.template, each.record.params))
        return sorted(same, key=merit, reverse=True)

    def hint(self, swept: bool) -> str | None:
        """For a new run, a line about the stored one that its user may have meant."""
        typed, seeds = set(map(key_of, self._spec.overrides)), seed_keys(self._spec.params)

        def may_be_meant(changes: Differences) -> bool:
            if any(map(_is_new_key, changes.values())):
                return not any(f"{key}.".startswith(f"{each}.") for key in changes for each in typed)
            return any(
                key not in seeds and (not swept or key not in typed or _kind(key, *changes[key])) for key in changes
            )

        near = [each for each in self._near(_MOST_KEYS) if may_be_meant(each[1])]
        near.sort(key=lambda each: (not any(_kind(key, *pair) for key, pair in each[1].items()), len(each[1]), each[0]))
        for folder, changes in near[:_MOST_LOOKS]:
            status = _status(folder)
            if status and (text := self._advice(folder, changes, status)):
                match = self._opened(folder)
                if match is None or not self._spec.is_comparable(match.record.name, match.template):
                    continue
                if match.record.times.get("launched") != self._spec.began and not _was_typed(match.record, changes):
                    return f"This is a new run. {folder} {text}"
        return None

    def _advice(self, folder: Path, changes: Differences, status: str) -> str | None:
        conceal = Concealer().value
        changes = {key: (conceal(old, key), conceal(new, key)) for key, (old, new) in changes.items()}
        added = {key: new for key, (old, new) in changes.items() if old is ABSENT}
        removed = [key for key, (_, new) in changes.items() if new is ABSENT]
        resume = f"python {PROGRAM} {shlex.quote(f'{KEY}resume={folder}')}"
        reuse = "If that changes no result, reuse it by adding this, here or in the config:"
        if added or removed:
            remedies = [f"++{KEY}directory.assume.{key}={_literal(value)}" for key, value in added.items()]
            remedies += [self._ignoring(removed)] * bool(removed)
            parts = " and ".join(filter(None, [_keys("lacks", added), _keys("has", removed)]))
            return f"differs only in that it {parts}.\n  {reuse} {shlex.join(remedies)}"
        ((key, (old, new)),) = changes.items()
        difference = f"differs only in {key} ({spelt(old)}, now {spelt(new)})"
        ignore, kind = f"{reuse} {shlex.quote(self._ignoring([key]))}", _kind(key, old, new)
        if kind == "longer" and saved_steps(folder / CHECKPOINTS):
            return f"{difference}.\n  To train only the rest, as its child: {resume} {key}={new}"
        if kind == "no matter":
            return f"{difference}.\n  {ignore}"
        if status != "finished":
            return f"is unfinished, and {difference}.\n  To go on with it as it was: {resume}\n  {ignore}"
        return None

    def _ignoring(self, keys: list[str]) -> str:
        return f"++{KEY}directory.ignore=[{','.join([*self._spec.rules.ignore, *keys])}]"


def _kind(key: str, old: Any, new: Any) -> str | None:
    """What a change is, where that suggests by itself that the stored run would do."""
    if ABSENT in (old, new):
        return "key"
    is_length = _LENGTH.search(key) and not _NO_LENGTH.search(key.rpartition(".")[2])
    if is_length and all(type(each) in (int, float) for each in (old, new)) and new > old:
        return "longer"
    return "no matter" if _NO_MATTER.search(key) else None


def _status(folder: Path) -> str | None:
    """That of an idle run which has work in it."""
    with contextlib.suppress(RunnerError, OSError):
        status = record.status if (record := read_record(folder)) else None
        return status if status == "finished" or (status != "running" and saved_steps(folder / CHECKPOINTS)) else None
    return None


def _is_new_key(values: tuple[Any, Any]) -> bool:
    return any(each is ABSENT for each in values)


def _was_typed(record: RunRecord, changes: Differences) -> bool:
    """Whether a key that only the stored run has came from its command line."""
    typed = tuple(f"{key_of(each)}." for each in record.command or ())
    return any(new is ABSENT and f"{key}.".startswith(typed) for key, (_, new) in changes.items())


def _keys(verb: str, keys: Collection[str]) -> str:
    return f"{verb} {', '.join(keys)}" if keys else ""


def _literal(value: Any) -> str:
    """In Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    return quote(value) if isinstance(value, str) else json.dumps(value)
