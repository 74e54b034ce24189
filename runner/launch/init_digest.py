"""Whether the weights that `init_from` names are still those that a run began from."""

import contextlib
import functools
import hashlib
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from runner.checkpoint.safetensor_files import base_of_adapter, files_of
from runner.checkpoint.storage import WeightsSource
from runner.config.keys import Config
from runner.directory.names import SHARDS
from runner.directory.record import RunRecord
from runner.errors import RunnerError
from runner.files import MISSING, patiently
from runner.inexact import inexact
from runner.launch.init_source import initial_weights
from runner.spelling import KEY


def changed_weights(config: Config, record: RunRecord) -> Path | None:
    """Their path, if they differ. Weights that are gone have not changed."""
    with contextlib.suppress(OSError, RunnerError):
        source = initial_weights(config, needed=False) if record.init_digest else None
        if source is not None and weights_digest(source) != record.init_digest:
            return source.path
    return None


def check_weights(config: Config, folder: Path, record: RunRecord, has_result: bool) -> None:
    if config["code"] != "current" and (path := changed_weights(config, record)):
        current = "print the stored result, from the earlier weights" if has_result else "continue, marked as not exact"
        raise RunnerError(
            f"{folder} began from weights that have changed since: {path}\n"
            f"  {KEY}code=current    {current}\n"
            f"  {KEY}overwrite=true  start again from today's weights\n"
            f"  {KEY}name=OTHER      keep this run, and start another"
        )


def record_weights(source: WeightsSource, record: RunRecord, report: Callable[..., None]) -> None:
    if (digest := weights_digest(source)) != record.init_digest:
        if record.init_digest:
            inexact("The weights that init_from names have changed since it began.")
        report(init_digest=digest)


def weights_digest(source: WeightsSource) -> str:
    """Changes when the weights do. A copy, a `touch` or the same training done again is no change."""
    path = source.path
    if source.custom_storage and path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
    elif path.is_dir() or path.suffix == ".json":
        base = base_of_adapter(path)
        files = files_of(path) + (files_of(base) if base and base.is_dir() else [])
    else:
        files = [path]
    try:
        return hashlib.sha256(repr([patiently(_checksums, file) for file in files]).encode()).hexdigest()
    except MISSING as error:
        raise RunnerError(f"init_from: {error.filename} is missing.\n  Export or download it again.") from None


def _checksums(file: Path) -> object:
    found = file.stat()
    return _read_checksums(file.resolve(), found.st_ino, found.st_size, found.st_ctime_ns)


@functools.cache
def _read_checksums(file: Path, *_version: int) -> object:
    """An archive of torch's lists a CRC for each tensor, so only other files are read through."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        # The rest of a checkpoint holds clock readings. That of a sharded one also names its shards.
        whole = archive.comment.startswith(b"crc32=") and not any(file.parent.glob(f"*{SHARDS}"))
        wanted = r".*/data/\d+" if whole else r".*/data(/\d+|\.pkl)"
        sums = [(each.file_size, each.CRC) for each in archive.infolist() if re.fullmatch(wanted, each.filename)]
        if any(crc for _, crc in sums):  # torch can be told to leave them out.
            return sums
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
