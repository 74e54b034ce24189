"""`SharedList`: Python records packed into one buffer that all of a machine's processes map.

The buffer holds a pickle per record, then the offset of each and of their end, then their number. It lives
in a file without a name, which the kernel frees when its last holder dies: there is nothing to clean up.
"""

import contextlib
import errno
import io
import mmap
import operator
import os
import pickle
import socket
import struct
import sys
import tempfile
import time
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar, overload

from runner.errors import MisuseError, SaveError

T = TypeVar("T")

WORD = 8
BLOCK = 1 << 20
SMALL = 1 << 16  # A copy of this much is cheaper than the file descriptors that sharing it takes.


class SharedList(Sequence[T]):
    """A read-only sequence of picklable records, held once per machine. Each read returns a fresh copy.

    Reading an ordinary list writes to reference counts, so every loader worker ends up with its own copy.
    """

    def __init__(self, iterable: Iterable[T] = ()) -> None:
        with _nameless_file() as file:
            _pack(iterable, file)
            self._share(file)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        length = len(self._offsets) - 1
        if isinstance(index, slice):
            return [self[position] for position in range(length)[index]]
        position = operator.index(index)
        if not -length <= position < length:
            raise IndexError(f"index {position} is out of range for a SharedList of {length} records")
        position %= length
        return pickle.loads(self._buffer[self._offsets[position] : self._offsets[position + 1]])

    def __iter__(self) -> Iterator[T]:
        for start, end in pairwise(self._offsets):
            yield pickle.loads(self._buffer[start:end])

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} records in {len(self._buffer):,} bytes>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> Any:
        # Only a process that is being started can inherit the file. Any other pickle may outlive it.
        if self._descriptor is not None and get_spawning_popen() is not None:
            return DupFd(self._descriptor)
        return bytes(self._buffer)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, bytes):
            with _nameless_file() as file:
                with _room():
                    file.write(state)
                    file.flush()
                self._share(file)
        else:
            self._map(state.detach())

    def _share(self, file: BinaryIO) -> None:
        """Maps an equal buffer that the machine already holds, or else offers this one to others.

        Ranks meet by content, without a collective, so none waits for another or reads another's records.
        """
        own, size = file.fileno(), file.tell()
        self._descriptor: int | None = None
        if size <= SMALL:
            self._index(memoryview(os.pread(own, size, 0)))
            return
        twin = None
        if sys.platform == "linux":
            checksum = 0
            for block in _blocks(own):
                checksum = zlib.crc32(block, checksum)
            address = f"\0exact-runner/shared-list/{os.getuid()}/{size}/{checksum:08x}"
            with contextlib.suppress(OSError):  # Where a sandbox forbids this, a rank keeps its own copy.
                twin = self._meet(address, own)
        self._map(os.dup(own) if twin is None else twin)

    def _meet(self, address: str, own: int) -> int | None:
        # An abstract socket has exactly one owner, dies with it, and tells a caller the owner's pid.
        # Nobody accepts the calls, so there is no thread, and a busy or stopped owner blocks nobody.
        with socket.socket(socket.AF_UNIX) as door:
            door.setblocking(False)
            for _ in range(100):
                try:
                    door.bind(address)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                else:
                    door.listen(socket.SOMAXCONN)
                    weakref.finalize(self, os.close, door.detach()).atexit = False
                    return None
                try:
                    door.connect(address)
                except ConnectionRefusedError:  # The owner is about to listen, or has just gone.
                    time.sleep(0.01)
                else:
                    peer = door.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
                    pid, uid, _ = struct.unpack("iII", peer)
                    return _open_twin(pid, own) if uid == os.geteuid() else None
        return None

    def _map(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._index(memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)))

    def _index(self, buffer: memoryview) -> None:
        length = buffer[-WORD:].cast("Q")[0]
        self._buffer = buffer
        self._offsets = buffer[-WORD * (length + 2) : -WORD].cast("Q")


class _Pickler(pickle.Pickler):
    """Stores a tensor as its elements.

    torch's own pickle holds the whole storage behind a view, once for each record, and its address in
    memory, which would make equal records differ between ranks.
    """

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or type(obj) is not torch.Tensor or obj.requires_grad or vars(obj):
            return NotImplemented
        if obj.device.type != "cpu" or obj.layout != torch.strided or obj.is_nested:
            return NotImplemented
        if obj.dtype == torch.bfloat16:  # NumPy has no such type.
            return operator.methodcaller("view", obj.dtype), (obj.view(torch.int16),)
        try:
            return torch.from_numpy, (obj.numpy(),)
        except (TypeError, RuntimeError):
            return NotImplemented


@contextlib.contextmanager
def _nameless_file() -> Iterator[BinaryIO]:
    """Memory that the size of /dev/shm does not limit, or a deleted file where the system has none."""
    create: Callable[[str], int] | None = getattr(os, "memfd_create", None)
    raw: Any = None
    if create is not None:
        with contextlib.suppress(OSError):
            raw = io.FileIO(create("SharedList"), "r+")
    # Closing only the raw file drops what is still buffered, which after a failed write would fail again.
    with raw or tempfile.TemporaryFile(buffering=0) as unbuffered:
        yield io.BufferedWriter(unbuffered, BLOCK)


def _no_room(error: OSError) -> SaveError:
    return SaveError(
        f"SharedList could not store its records: {error.strerror}.\n"
        "  Free some memory, raise `ulimit -f`, or set TMPDIR to a folder with room."
    )


@contextlib.contextmanager
def _room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _no_room(error) from error


def _pack(records: Iterable[Any], file: BinaryIO) -> None:
    offsets = array("Q", [0])
    for index, record in enumerate(records):
        try:
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(record)
        except OSError as error:
            raise _no_room(error) from error
        except Exception as error:
            raise MisuseError(
                f"SharedList cannot pickle record {index}: {error}\n"
                "  Store plain data in the records, and build other objects in the dataset's __getitem__."
            ) from error
        offsets.append(file.tell())
    offsets.append(len(offsets) - 1)
    with _room():
        file.write(bytes(-file.tell() % WORD))
        file.write(offsets)
        file.flush()


def _blocks(descriptor: int) -> Iterator[bytes]:
    for start in range(0, os.fstat(descriptor).st_size, BLOCK):
        yield os.pread(descriptor, BLOCK, start)


def _open_twin(pid: int, own: int) -> int | None:
    """Opens the nameless file of process `pid` that has the same bytes as `own`."""
    mine = os.fstat(own)
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # The process opens and closes files meanwhile.
            theirs = link.stat()
            if theirs.st_nlink or theirs.st_size != mine.st_size or os.path.samestat(theirs, mine):
                continue
            with open(os.open(link, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                twin = file.fileno()
                if os.path.samestat(os.fstat(twin), theirs) and all(map(operator.eq, _blocks(own), _blocks(twin))):
                    return os.dup(twin)
    return None
