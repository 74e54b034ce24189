"""`tags.json`: what the user has said about a run. No run reads it, so it may change while one trains."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import TAGS
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import exists, read_json, taking_turns, write_json


class Tags(NamedTuple):
    tags: list[str]
    note: str


def _stored(folder: Path) -> Tags | None:
    """None also for an experiment's own file of that name."""
    found = read_json(folder / TAGS) or {}
    if found.keys() == set(Tags._fields) and isinstance(found["tags"], list) and isinstance(found["note"], str):
        return Tags([str(tag) for tag in found["tags"]], found["note"])
    return None


def read_tags(folder: Path) -> Tags:
    return _stored(folder) or Tags([], "")


def are_in_doubt(store: RunStore) -> bool:
    """Whether the run has, or had, a tags file that is not as `tag` wrote it."""
    return (TAGS in store.entries() or exists(store.folder / TAGS)) and not store.is_ours(TAGS)


def change_tags(folder: Path, add: Sequence[str], remove: Sequence[str], note: str | None) -> Tags:
    with taking_turns(folder, seconds=60):
        if _stored(folder) is None and exists(folder / TAGS):
            raise RunnerError(
                f"{folder / TAGS} is damaged, or the experiment wrote it, so it is left as it is.\n"
                "  Rename it to tag this run."
            )
        before = read_tags(folder)
        tags = [tag for tag in dict.fromkeys([*before.tags, *add]) if tag not in remove]
        after = Tags(tags, before.note if note is None else note)
        write_json(folder / TAGS, after._asdict())
        RunStore(folder).seal(TAGS)
        return after
