"""A mirror's objects, through obstore. Only the agent's process may use this."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from runner.errors import DeniedError, GoneError, MirrorError
from runner.mirror.address import is_url

CHUNK, AT_ONCE = 8 * 2**20, 12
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


class Bucket:
    def __init__(self, mirror: str) -> None:
        from obstore import exceptions, store

        self.mirror, self._errors = mirror, exceptions
        with self._asking():
            if is_url(mirror):
                connect: Any = functools.partial(store.from_url, mirror, retry_config=_RETRIES)
                self._quick, self._slow = (connect(client_options={"timeout": each}) for each in ("20s", "15m"))
            elif os.path.isdir(os.path.dirname(mirror)):
                self._quick = self._slow = store.LocalStore(mirror, mkdir=True, automatic_cleanup=True)
            else:
                raise DeniedError(f"The mirror {mirror} cannot be made, as the folder above it does not exist.")

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        errors = self._errors
        try:
            yield
        except (errors.BaseError, OSError, ValueError) as error:
            is_denied = isinstance(error, errors.PermissionDeniedError | errors.UnauthenticatedError | PermissionError)
            kind = GoneError if isinstance(error, FileNotFoundError) else DeniedError if is_denied else MirrorError
            raise kind(
                f"The mirror {self.mirror} cannot be used: {_cause(error)}\n"
                "  Check that the bucket exists, and the credentials, region and endpoint in the environment."
            ) from None

    def keys(self, below: str) -> list[str]:
        with self._asking():
            return [each["path"] for each in self._quick.list(below, chunk_size=1000).collect()]

    def read(self, key: str) -> bytes:
        with self._asking():
            return bytes(self._quick.get(key).bytes())

    def read_ranges(self, key: str, ranges: Sequence[tuple[int, int]]) -> Sequence[Any]:
        """Each is a start and a length."""
        starts, lengths = map(list, zip(*ranges, strict=True))
        with self._asking():
            return self._slow.get_ranges(key, starts=starts, lengths=lengths)  # type: ignore[no-any-return]

    def create(self, key: str, content: bytes) -> bool:
        """False if it exists."""
        with self._asking():
            try:
                self._quick.put(key, content, mode="create")
            except self._errors.AlreadyExistsError:
                return False
        return True

    def write(self, key: str, chunks: Iterator[bytes], size: int) -> None:
        with self._asking():
            content = chunks if size > CHUNK else b"".join(chunks)
            self._slow.put(key, content, use_multipart=size > CHUNK, chunk_size=chunk_size(size))

    def delete(self, keys: Iterable[str]) -> None:
        with self._asking():
            for key in keys:
                with contextlib.suppress(FileNotFoundError):
                    self._quick.delete(key)


open_bucket = functools.cache(Bucket)
