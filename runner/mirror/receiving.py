"""Downloads files of a copy, and checks each against its seal."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from runner.errors import DamagedError, GoneError
from runner.mirror import index
from runner.mirror.address import Address
from runner.mirror.bucket import CHUNK, open_bucket, pool
from runner.mirror.copies import LINK, Copy
from runner.mirror.synced import seal_now

T = TypeVar("T")
_TRIES = 20
_Span = tuple[int, int, Path, int]
"""The start and length in a part, and the file and the offset where they belong."""


def _requests(copy: Copy, names: Iterable[str], place: Path) -> Iterator[tuple[str, list[_Span]]]:
    short: dict[str, list[_Span]] = defaultdict(list)
    for name in names:
        offset = 0
        for part, start, length in copy[name].pieces:
            spans = [(start + at, min(CHUNK, length - at), place / name, offset + at) for at in range(0, length, CHUNK)]
            yield from ((part, [span]) for span in spans[:-1])
            short[part] += spans[-1:]
            offset += length
    yield from short.items()


def download(address: Address, entry: index.Entry, copy: Copy, names: Iterable[str], place: Path) -> list[str]:
    """Into a folder of the caller's own, which may have some already. Gives those that the mirror has damaged."""
    names = [
        name for name in names if not copy[name].seal.startswith(LINK) and seal_now(place, name) != copy[name].seal
    ]
    for name in names:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).unlink(missing_ok=True)
        (place / name).touch()

    def fetch(request: tuple[str, list[_Span]]) -> None:
        part, spans = request
        with contextlib.suppress(GoneError):
            contents = open_bucket(address.mirror).read_ranges(index.part_key(address, part), [s[:2] for s in spans])
            for (_, _, path, offset), content in zip(spans, contents, strict=True):
                with open(path, "r+b") as file:
                    file.seek(offset)
                    file.write(content)

    list(pool("parts").map(fetch, _requests(copy, names, place)))
    damaged = [name for name in names if seal_now(place, name) != copy[name].seal]
    if damaged and index.newest(address).copy != entry.copy:
        raise GoneError(f"{address} changes faster than it can be fetched. Wait for the run to stop.")
    for name in damaged:
        os.truncate(place / name, 0)
    return damaged


def damage_error(address: Address, name: str) -> DamagedError:
    return DamagedError(
        f"{address} has lost {name}, or it is damaged there.\n  To give that copy up: python -m runner rm {address}"
    )


def following(address: Address, entry: index.Entry, action: Callable[[index.Entry], T]) -> T:
    """Does it again with the newest entry, if a live run has pruned the copy meanwhile."""
    for _ in range(_TRIES):
        try:
            return action(entry)
        except GoneError:
            entry, before = index.newest(address), entry
            if entry.copy == before.copy:
                raise damage_error(address, "the list of its files") from None
    return action(entry)
