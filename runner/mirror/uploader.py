"""In the agent's process: holds a run's lease in the mirror, and commits a copy whenever the run has saved."""

import contextlib
import json
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from runner.directory.lease import LEASE_SECONDS
from runner.directory.names import CHECKPOINTS, MANIFEST, RECORD, TAGS, WITNESS, is_reserved
from runner.directory.ownership import Ownership
from runner.directory.seals import stamp_of
from runner.errors import LostError, MirrorError, RunnerError, RunningError
from runner.files import MISSING, read_json
from runner.mirror import index
from runner.mirror.address import Address
from runner.mirror.bucket import open_bucket
from runner.mirror.capture import Capture
from runner.mirror.copies import Copy, packed, parts_of, read_copy, seals_of
from runner.mirror.fetching import lacking_error
from runner.mirror.sending import Sending
from runner.mirror.synced import Synced

_RENEWAL_SECONDS = LEASE_SECONDS / 10
_REST = 10
"""After a capture it waits so many times as long, as a folder may have very many files."""


class Job(NamedTuple):
    address: Address
    folder: Path
    holder: dict[str, Any]
    ownership: Ownership
    replaces: bool
    """Whether the run starts again, whatever the mirror has."""
    trains: bool
    """If not, the mirror loses no file, and keeps its own version of the runner's."""


class Uploader:
    def __init__(self, job: Job, is_first: bool) -> None:
        self._job, self._synced, address = job, Synced.of(job.folder), job.address
        self._lock, self._parent, self._is_over = threading.Lock(), os.getppid(), False
        self._seen: object = None
        self._due = self._rested = 0.0
        self._parts = index.parts(address)  # Listed before the lease is taken, so none can be a later holder's.
        self._entry = entry = index.newest(address)
        if is_first:
            self._check(entry)
        elif entry.writer != job.holder["token"]:
            raise self._loss()
        is_known = entry.copy in self._synced.copies
        self._copy: Copy = read_copy(address, entry) if is_known and not job.replaces else {}
        if (
            taken := index.append(address, entry, entry._replace(holder=job.holder, writer=job.holder["token"]))
        ) is None:
            raise index.running_error(address, index.newest(address)) if is_first else self._loss()
        self._entry = taken
        threading.Thread(target=self._renew, daemon=True).start()

    def _check(self, entry: index.Entry) -> None:
        job = self._job
        if entry.is_held:
            raise index.running_error(job.address, entry)
        if entry.copy not in self._synced.copies and not job.replaces:
            if entry.copy:
                raise RunningError(
                    f"Another machine has written {job.address} in the last moments. Repeat the command."
                )
            if self._synced.absent(job.folder):
                raise lacking_error(job.folder, self._synced)
        index.check_is_exclusive(job.address.mirror)

    def _loss(self) -> LostError:
        return LostError(
            f"This process has lost {self._job.address}: another has taken the run over, or it was deleted there.\n"
            "  It writes nothing more to the mirror. If the other has gone on, this folder and the mirror have parted."
        )

    def _commit(self, **changes: Any) -> None:
        with self._lock:
            entry = (
                None if self._is_over else index.append(self._job.address, self._entry, self._entry._replace(**changes))
            )
            self._is_over = entry is None or entry.holder is None
            if entry is None:
                raise self._loss()
            self._entry = entry

    def _renew(self) -> None:
        while not self._is_over and os.getppid() == self._parent:
            if time.time() - self._entry.renewed > _RENEWAL_SECONDS * 1.25:  # Most often a copy has renewed it.
                with contextlib.suppress(RunnerError):
                    self._commit()
            time.sleep(1)

    def _saves(self) -> object:
        found = []
        for name in (CHECKPOINTS, WITNESS):
            with contextlib.suppress(*MISSING):
                found.append(stamp_of(os.stat(self._job.folder / name)))
        return found

    def step(self, sends: bool, is_last: bool) -> None:
        if self._is_over:
            raise self._loss()
        saves, now = self._saves(), time.monotonic()
        if sends and (is_last or (now > self._rested and (saves != self._seen or now > self._due))):
            self._send(is_last)
            self._seen, self._due = saves, now + _RENEWAL_SECONDS
        elif is_last:
            self._commit(holder=None)

    def _captured(self) -> tuple[Sending, dict[str, Any] | None]:
        job, synced, before, began = self._job, self._synced, self._copy, time.monotonic()
        stamps = {k: v for k, v in synced.stamps.items() if k in before and before[k].seal == synced.seals.get(k)}
        sending = Sending(job.address, before, self._parts.add)
        with Capture(job.folder, stamps | {RECORD: None}) as capture:
            self._rested = time.monotonic() + _REST * (time.monotonic() - began)
            job.ownership.check()
            if RECORD not in capture.files:
                raise MirrorError(f"{job.folder / RECORD} is missing.")
            with capture.opened(RECORD) as (descriptor, status):
                record = json.loads(os.pread(descriptor, status.st_size, 0))
            is_idle = not job.trains and record == self._entry.record
            kept = {name for name in before if is_idle and name != MANIFEST and is_reserved(name.partition("/")[0])}
            capture.files = {name: status for name, status in capture.files.items() if name not in kept}
            sending.add(capture, stamps)
        if record.get("uid") == (self._entry.record or {}).get("uid"):
            carried = before.keys() - sending.copy.keys()
            carried &= carried if is_idle else synced.absent(job.folder)
            sending.copy |= {name: before[name] for name in carried}
        return sending, record

    def _send(self, is_last: bool) -> None:
        job, synced = self._job, self._synced
        sending, record = self._captured()
        if is_last and not sending.is_whole:
            raise MirrorError(f"Something is still writing over a file in {job.folder}.")
        copy, name = sending.copy, self._entry.copy
        if copy != self._copy:
            name = sending.put("files.json.gz", packed(copy))
            job.ownership.check()
            synced.mirror, synced.name = job.address
            synced.copies = [*synced.copies, name] if synced.copies else ["", name]
            synced.write(job.folder)
        if copy != self._copy or is_last:
            size, tags = sum(file.size for file in copy.values()), read_json(job.folder / TAGS)
            self._commit(copy=name, record=record, tags=tags, size=size, holder=None if is_last else job.holder)
        assert name is not None
        unfetched = [each for each in synced.unfetched if each in copy and each not in sending.stamps]
        self._copy, self._synced = copy, Synced(*job.address, [name], seals_of(copy), sending.stamps, unfetched)
        if self._synced != synced:
            job.ownership.check()
            self._synced.write(job.folder)
        with contextlib.suppress(MirrorError):  # The next holder deletes what this one could not.
            unused = self._parts - parts_of(copy) - {name}
            open_bucket(job.address.mirror).delete(index.part_key(job.address, part) for part in unused)
            self._parts -= unused


_uploaders: dict[str, Uploader] = {}


def begin(job: Job) -> None:
    _uploaders[job.holder["token"]] = Uploader(job, is_first=True)


def step(job: Job, sends: bool, is_last: bool) -> None:
    """The last gives the lease back. If the agent has been killed, a new one goes on with that lease."""
    if job.holder["token"] not in _uploaders:
        _uploaders[job.holder["token"]] = Uploader(job, is_first=False)
    _uploaders[job.holder["token"]].step(sends, is_last)


def remove(address: Address, listed: index.Entry) -> None:
    """An empty entry stays, so that the numbers go on."""
    parts, entry = index.parts(address), index.newest(address)
    if entry.is_held:
        raise RunnerError("it is running. Stop it first.")
    if entry.copy != listed.copy or index.append(address, entry, index.Entry(writer=uuid.uuid4().hex)) is None:
        raise RunnerError("it has changed since it was listed. Repeat the command.")
    open_bucket(address.mirror).delete(index.part_key(address, part) for part in parts)
