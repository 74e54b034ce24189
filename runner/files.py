"""Writes that a crash cannot tear, reads that outlast a passing error, and strict JSON."""

import contextlib
import errno
import fcntl
import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from runner.errors import UnreadableError

OWNED = ".made-by-runner"
"""Marks a logger's folder. One of the same name that the experiment made is not ours to delete."""
PARTIAL = ".partial"
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
MISSING = (FileNotFoundError, NotADirectoryError)
_PASSING = (errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSES = (0.05, 0.2, 0.75, 2.0)
T = TypeVar("T")


def is_passing(error: BaseException | None) -> bool:
    """Whether a network filesystem gives this error for a sound file, and may not give it again."""
    return isinstance(error, OSError) and error.errno in _PASSING


def full_disk(error: BaseException | None) -> OSError | None:
    """The lack of room behind an error, if there is one. torch hides it behind a complaint about its position."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        error = error.__cause__ or error.__context__
    return error


def retried(action: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return action()
        except OSError as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return action()


def unreadable(path: object, error: OSError) -> UnreadableError:
    remedy = "Repeat the command once the filesystem answers" if is_passing(error) else "Mend that, and try again"
    return UnreadableError(f"{path} cannot be read: {error.strerror or error}\n  It is left as it is. {remedy}.")


def patiently(read: Callable[[Path], T], path: Path) -> T:
    """`read(path)`, retried and then refused. Only the errors that say what is at `path` come through."""
    try:
        return retried(lambda: read(path))
    except (*MISSING, IsADirectoryError):
        raise
    except OSError as error:
        raise unreadable(path, error) from error


def exists(path: Path) -> bool:
    """`os.path.lexists`, which however takes any error for a no."""
    try:
        patiently(os.lstat, path)
    except MISSING:
        return False
    return True


def shown(path: Path) -> str:
    """As a user would type it here."""
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}{PARTIAL}")


def sync_directory(path: Path) -> None:
    with contextlib.suppress(OSError):  # Some network filesystems cannot sync a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path, sync: bool = True, read_only: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` whole when the block ends, or leaves no trace."""
    partial = _partial(path)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            with contextlib.suppress(OSError):  # Not every filesystem has modes.
                if read_only:
                    os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & 0o444)
            if sync:
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if sync:
        sync_directory(path.parent)


def flock(descriptor: int, seconds: float) -> bool:
    """Takes the lock, or says that another process has held it all that time. A filesystem with none grants it."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        except OSError:
            return True
        else:
            return True


@contextlib.contextmanager
def taking_turns(folder: Path, seconds: float = 2) -> Iterator[None]:
    """One process at a time. It goes ahead when the one in front seems suspended."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        flock(descriptor, seconds)
        yield
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Follows no link, and leaves what will not go."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def delete(path: Path) -> None:
    """Follows no link. Unlike `remove`, it raises for what will not go."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def duplicate(source: Path, destination: Path) -> None:
    """Gives a file that never changes a second name: a hard link, or a copy where there are none."""
    partial = _partial(destination)
    if source.is_dir():
        shutil.copytree(source, partial, copy_function=lambda old, new: duplicate(Path(old), Path(new)))
        remove(destination)
        os.replace(partial, destination)
        return
    try:
        os.link(source, partial)
    except OSError:
        with open(source, "rb") as original, atomic_write(destination) as file:
            shutil.copyfileobj(original, file)
    else:
        os.replace(partial, destination)
        partial.unlink(missing_ok=True)  # A rename onto the same file leaves both names.


def point(link: Path, target: Path) -> None:
    """Makes `link` open `target`, its neighbour, with or without symlinks."""
    partial = _partial(link)
    try:
        os.symlink(target.name, partial)
    except OSError:
        duplicate(target, link)
    else:
        os.replace(partial, link)


def strict(value: Any) -> Any:
    """Spells NaN and the infinities as the strings in `NON_FINITE`, since JSON has no such numbers."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def revive(value: Any) -> Any:
    """The inverse of `strict`."""
    if isinstance(value, str):
        return NON_FINITE.get(value, value)
    if isinstance(value, dict):
        return {key: revive(item) for key, item in value.items()}
    if isinstance(value, list):
        return [revive(item) for item in value]
    return value


def write_json(path: Path, value: Any, sync: bool = True) -> None:
    with atomic_write(path, sync) as file:
        file.write(json.dumps(strict(value), indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file, or None when the file is missing or torn."""
    try:
        value = json.loads(patiently(Path.read_bytes, path))
    except (*MISSING, IsADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) else None
