"""A mirror's objects, through obstore. Only the agent's process may use this."""

import contextlib
import functools
import operator
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

from runner.errors import DeniedError, GoneError, MirrorError
from runner.mirror.address import is_url

CHUNK, AT_ONCE = 8 * 2**20, 12
_SECONDS, _MOST_SECONDS, _TRIES = 30, 1920, 5
_connecting = threading.Lock()
T = TypeVar("T")
_MOST_CHUNKS = 9000  # S3 takes 10,000 for an object.
_RETRIES = {"max_retries": 12, "retry_timeout": timedelta(seconds=10), "backoff": {"max_backoff": timedelta(seconds=2)}}


@functools.cache
def pool(purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(AT_ONCE, purpose)


def chunk_size(size: int) -> int:
    return max(CHUNK, size // _MOST_CHUNKS)


def _cause(error: Exception) -> str:
    """Without the answer's body and the URL's query, which may hold a key or a signature."""
    text = str(error).partition("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>", text)
    line = re.sub(r"\?\S*", "", re.split(r"\n|:? ?<\?xml|:? ?\{", text)[0])
    return re.sub(r"^.*?(?=Error performing [A-Z])| in [\d.]+.?s[^-]*(?= -)", "", line) + (
        f" ({code[1]})" if code else ""
    )


@functools.cache
def _store(mirror: str, seconds: int) -> Any:
    """Given as `client_options`, the timeout would displace all those in the environment, such as a proxy."""
    from obstore.store import LocalStore, from_url

    os.environ.update({f"{cloud}_TIMEOUT": f"{seconds}s" for cloud in ("AWS", "GOOGLE", "AZURE")})
    if is_url(mirror):
        return from_url(mirror, retry_config=_RETRIES)  # type: ignore[call-overload]
    if not os.path.isdir(os.path.dirname(mirror)):
        raise DeniedError(f"The mirror {mirror} cannot be made, as the folder above it does not exist.")
    return LocalStore(mirror, mkdir=True, automatic_cleanup=True)


class Bucket:
    def __init__(self, mirror: str) -> None:
        self.mirror = mirror
        self._transfer_seconds = _SECONDS
        """Short, for a connection that has gone silent. It doubles whenever that was too short for a slow link."""

    def _ask(self, request: Callable[[Any], T], is_transfer: bool = False, tries: int = _TRIES) -> T:
        """obstore retries what the store has failed at, but not each connection that breaks."""
        from obstore import exceptions

        seconds, began = self._transfer_seconds if is_transfer else _SECONDS, time.monotonic()
        try:
            with _connecting:
                store = _store(self.mirror, seconds)
            return request(store)
        except exceptions.AlreadyExistsError:
            raise FileExistsError from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            denials = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError | PermissionError
            kind = GoneError if isinstance(error, FileNotFoundError) else MirrorError
            kind, cause = DeniedError if isinstance(error, denials) else kind, _cause(error)
        taken = time.monotonic() - began
        if is_transfer and taken > seconds:
            self._transfer_seconds = min(2 * seconds, _MOST_SECONDS)
        if kind is MirrorError and tries > 1 and (taken < 1 or (is_transfer and taken > seconds)):
            time.sleep(0.1 * 2 ** (_TRIES - tries))
            return self._ask(request, is_transfer, tries - 1)
        raise kind(
            f"The mirror {self.mirror} cannot be used: {cause}\n"
            "  Check that the bucket exists, and the credentials, region and endpoint in the environment."
        )

    def keys(self, below: str) -> list[str]:
        return [each["path"] for each in self._ask(lambda store: store.list(below, chunk_size=1000).collect())]

    def read(self, key: str) -> bytes:
        return bytes(self._ask(lambda store: store.get(key).bytes()))

    def read_ranges(self, key: str, ranges: Sequence[tuple[int, int]]) -> list[Any]:
        """Each is a start and a length."""
        starts, lengths = map(list, zip(*ranges, strict=True))
        return list(self._ask(lambda store: store.get_ranges(key, starts=starts, lengths=lengths), is_transfer=True))

    def create(self, key: str, content: bytes) -> bool:
        """False if it exists."""
        try:
            self._ask(lambda store: store.put(key, content, mode="create"))
        except FileExistsError:
            return False
        return True

    def write(self, key: str, chunks: Iterator[bytes], size: int) -> None:
        content = chunks if size > CHUNK else b"".join(chunks)
        options = {"use_multipart": size > CHUNK, "chunk_size": chunk_size(size)}
        self._ask(
            lambda store: store.put(key, content, **options), is_transfer=True, tries=1 if size > CHUNK else _TRIES
        )

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with contextlib.suppress(GoneError):
                self._ask(operator.methodcaller("delete", key))


open_bucket = functools.cache(Bucket)
