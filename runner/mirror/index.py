"""A run's numbered entries in the mirror. The highest names its newest whole copy, and who may write the next.

An entry is only ever created, with a conditional put. That is both the commit point and the lease.
"""

import contextlib
import json
import logging
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from runner.directory.lease import LEASE_SECONDS, Lease
from runner.directory.lock import held_error
from runner.errors import DamagedError, GoneError, MirrorError, RunnerError, RunningError
from runner.migrations import FORMAT, check_format
from runner.mirror.address import INDEX, PARTS, Address, is_inside, splits
from runner.mirror.bucket import open_bucket, pool

log = logging.getLogger("runner")
_ENTRY = re.compile(rf"{re.escape(INDEX)}/(.+)/(\d{{12}})\.json")


class Entry(NamedTuple):
    number: int = 0
    holder: dict[str, Any] | None = None
    renewed: float = 0.0
    writer: str = ""
    """The token of the process that has created it."""
    copy: str | None = None
    """The part that lists its files."""
    record: dict[str, Any] | None = None
    tags: dict[str, Any] | None = None
    size: int = 0
    """These three spare `ls` any other request."""

    @property
    def lease(self) -> Lease:
        return Lease(Path(), self.number, json.dumps(self.holder or {}).encode(), self.renewed)

    @property
    def is_held(self) -> bool:
        return bool(self.holder) and self.lease.holder_may_live()


def _key(address: Address, number: int) -> str:
    return f"{INDEX}/{address.name}/{number:012d}.json"


def part_key(address: Address, part: str = "") -> str:
    return f"{address.name}/{PARTS}/{part}"


def parts(address: Address) -> set[str]:
    return {key.removeprefix(part_key(address)) for key in open_bucket(address.mirror).keys(part_key(address))}


def numbers(below: Address) -> dict[str, list[int]]:
    """Those of the entries of each run at or below the address, by its name."""
    found: dict[str, list[int]] = {}
    for match in map(_ENTRY.fullmatch, sorted(open_bucket(below.mirror).keys(f"{INDEX}/{below.name}"))):
        if match and is_inside(match[1]):
            found.setdefault(match[1], []).append(int(match[2]))
    return found


def _read(address: Address, number: int) -> Entry:
    content = open_bucket(address.mirror).read(_key(address, number))
    try:
        stored = json.loads(content)
        check_format(stored.pop("format"), Path(address.name))
        return Entry(**stored | {"number": number})
    except (ValueError, TypeError, LookupError, AttributeError):
        raise DamagedError(
            f"{address.mirror}/{_key(address, number)} is damaged. Put back a copy, or delete it."
        ) from None


def newest(address: Address, known: list[int] | None = None) -> Entry:
    """An empty entry if it has none."""
    while known := known or numbers(address).get(address.name):
        try:
            return _read(address, known[-1])
        except GoneError:  # Its holder has written the next.
            known, before = numbers(address).get(address.name), known
            if known == before:
                raise
    return Entry()


def entries(below: Address, names: re.Pattern[str] | None = None) -> dict[str, Entry]:
    """The newest of each run at or below the address, or of those with such `names`."""
    found = {name: each for name, each in numbers(below).items() if names is None or names.fullmatch(name)}
    read = pool("entries").map(lambda name: newest(Address(below.mirror, name), found[name]), found)
    return dict(zip(found, read, strict=True))


def find(text: str) -> tuple[Address, dict[str, Entry]]:
    """The runs at or below what a user has typed, who does not say where the mirror ends."""
    for count, address in enumerate(candidates := splits(text)):
        try:
            found = entries(address) if "://" in text or Path(address.mirror, INDEX).is_dir() else {}
        except RunnerError:
            if not count:  # The credentials need not reach above the mirror.
                raise
        else:
            if found:
                return address, {name: entry for name, entry in found.items() if entry.copy}
    return candidates[0], {}


def running_error(address: Address, entry: Entry) -> RunningError:
    return held_error(address, entry.holder or {}, entry.lease)


def outwait(address: Address, entry: Entry) -> Entry:
    """Returns once another host's process has either lost the run or shown that it lives."""
    now = entry
    if entry.is_held and entry.lease.is_remote():
        host, seconds = entry.lease.holder.get("host"), min(entry.lease.seconds_left, LEASE_SECONDS)
        log.info("%s is held on %s. Waiting up to %d s to see if that process lives.", address, host, seconds)
        deadline = time.monotonic() + LEASE_SECONDS + 1
        while now.number == entry.number and now.is_held and time.monotonic() < deadline:
            time.sleep(1)
            now = newest(address)
    return now


def check_is_exclusive(mirror: str) -> None:
    bucket = open_bucket(mirror)
    if all(bucket.create(f"{INDEX}/probe", b"") for _ in range(2)):
        raise RunnerError(
            f"The mirror {mirror} ignores conditional puts, so two machines could both write a run there.\n"
            "  Use a store, or a version of it, that honours If-None-Match."
        )


def append(address: Address, last: Entry, entry: Entry) -> Entry | None:
    """Makes `entry` the one after `last`. None if another process has done so.

    After an error it may be there all the same, so a holder passes over entries that are its own.
    """
    bucket, number = open_bucket(address.mirror), last.number
    while True:
        entry = entry._replace(number=(number := number + 1), renewed=time.time())
        content = json.dumps({"format": FORMAT, **entry._asdict()}).encode()
        if bucket.create(_key(address, number), content):
            break
        try:
            there = _read(address, number)
        except GoneError:
            return None
        if there == entry:  # The answer to an earlier try was lost.
            break
        if there.writer != entry.writer:
            return None
    known = numbers(address).get(address.name, [])
    if known[-1:] != [number]:  # Another holder has gone so far ahead that it had pruned this number.
        return None
    if number > 1 and number - 1 not in known:  # Somebody has deleted the run's objects.
        bucket.delete([_key(address, number)])
        return None
    with contextlib.suppress(MirrorError):
        bucket.delete(_key(address, each) for each in known[:-1])
    return entry
