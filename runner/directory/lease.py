"""The file that names a folder's writer to every host, also where `flock` is missing or reaches only one."""

import contextlib
import json
import os
import socket
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from runner.directory.names import LEASE, LOCK, listing
from runner.files import MISSING, patiently

LEASE_SECONDS = 120
_UNWRITTEN_SECONDS = 5


def _boot() -> str | None:
    """Tells apart two machines of one name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def _slurm_job() -> tuple[str | None, int]:
    """The job, and how often it has been requeued."""
    job, restarts = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT", "")
    return job and f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{job}", int(restarts) if restarts.isdecimal() else 0


def describe_self(lock_inode: int | None) -> bytes:
    job, restarts = _slurm_job()
    holder = {"host": socket.gethostname(), "boot": _boot(), "pid": os.getpid(), "born": psutil.Process().create_time()}
    holder |= {"job": job, "restarts": restarts, "lock": lock_inode, "token": uuid.uuid4().hex}
    return json.dumps(holder).encode()


def lease_file(folder: Path, number: int) -> Path:
    return folder / f"{LEASE}{number}"


@dataclass(frozen=True)
class Lease:
    path: Path
    number: int
    content: bytes
    renewed: float

    @property
    def holder(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(holder := json.loads(self.content), dict):
                return holder
        return {}

    @property
    def seconds_left(self) -> float:
        return self.renewed + LEASE_SECONDS - time.time()

    def is_remote(self) -> bool:
        """Whether its holder is one that this host cannot see."""
        holder = self.holder
        if holder.get("host") != socket.gethostname():
            return bool(holder)
        return holder.get("boot", _boot()) != _boot() and self.renewed > psutil.boot_time()

    def runs_here(self) -> bool:
        try:
            process = psutil.Process(self.holder["pid"])
            return abs(process.create_time() - self.holder["born"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, KeyError, TypeError, ValueError):
            return False

    def holder_may_live(self) -> bool:
        if not self.is_remote():
            return self.runs_here()
        (job, restarts), holder = _slurm_job(), self.holder
        requeued = job is not None and holder.get("job") == job and holder.get("restarts") in range(restarts)
        return self.seconds_left > 0 and not requeued

    def is_live(self) -> bool:
        holder = self.holder
        if not self.content:  # Its holder is about to write it.
            return time.time() - self.renewed < _UNWRITTEN_SECONDS
        if self.is_remote():
            return self.holder_may_live()
        try:  # A copy of a live run has its lease, but another lock file.
            return self.runs_here() and holder.get("lock") in (None, os.stat(self.path.with_name(LOCK)).st_ino)
        except OSError as error:
            return not isinstance(error, MISSING)

    def put_back(self) -> None:
        with open(self.path, "xb") as file:
            file.write(self.content)
        os.utime(self.path, (self.renewed, self.renewed))


def _read(path: Path) -> Lease:
    with open(path, "rb") as file:  # Opening makes an NFS client ask the server for the time.
        return Lease(path, int(path.name.removeprefix(LEASE)), file.read(), os.fstat(file.fileno()).st_mtime)


def leases(folder: Path) -> list[Lease]:
    found = []
    for name in listing(folder):
        if name.startswith(LEASE) and name.removeprefix(LEASE).isdecimal():
            with contextlib.suppress(*MISSING):
                found.append(patiently(_read, folder / name))
    return found


def live_lease(folder: Path) -> Lease | None:
    return next((lease for lease in leases(folder) if lease.is_live()), None)
