"""Uploads what a capture has, and the mirror's last copy has not."""

import os
import re
import secrets
import stat
import zlib
from collections.abc import Callable, Iterator

from runner.directory.names import CHECKPOINTS
from runner.directory.seals import spelt_seal, stamp_of
from runner.files import MISSING
from runner.mirror.address import Address
from runner.mirror.bucket import CHUNK, chunk_size, open_bucket
from runner.mirror.capture import Capture
from runner.mirror.copies import Copy, File, Piece
from runner.mirror.index import part_key
from runner.mirror.synced import checksum, lasting_stamp

_SMALL, _FEW_PIECES = 2**18, 8


class Sending:
    def __init__(self, address: Address, before: Copy, note_part: Callable[[str], None]) -> None:
        """`note_part` hears of each part before it is written."""
        self.copy: Copy = {}
        self.stamps: dict[str, list[int] | None] = {}
        self.is_whole = True
        """False if a file was written over while it was read. The copy then has its earlier version, if any."""
        self._address, self._before, self._note_part = address, before, note_part
        self._bundle, self._bundle_name = bytearray(), self._name("small-files")

    def _name(self, label: str) -> str:
        """One that is never used again, so that no late deletion can hit a later copy."""
        return f"{secrets.token_hex(6)}-{re.sub(r'[^A-Za-z0-9_.-]', '_', label)[-64:]}"

    def _write(self, part: str, chunks: Iterator[bytes], size: int) -> str:
        self._note_part(part)
        open_bucket(self._address.mirror).write(part_key(self._address, part), chunks, size)
        return part

    def put(self, label: str, content: bytes) -> str:
        return self._write(self._name(label), iter([content]), len(content))

    def flush(self) -> None:
        if self._bundle:
            self._write(self._bundle_name, iter([bytes(self._bundle)]), len(self._bundle))
            self._bundle, self._bundle_name = bytearray(), self._name("small-files")

    def add(self, capture: Capture, stamps: dict[str, list[int] | None]) -> None:
        """`stamps` are those of files that the last copy has as they are."""
        self.copy |= {name: File(seal) for name, seal in capture.links.items()}
        for name, status in capture.files.items():
            if stamp_of(status) == stamps.get(name):
                self.copy[name], self.stamps[name] = self._before[name], stamps[name]
                continue
            try:
                with capture.opened(name) as (descriptor, status):
                    file, self.stamps[name] = self._sent(name, descriptor, status), lasting_stamp(status)
            except MISSING:
                continue
            if file is None:
                self.is_whole, self.stamps[name] = False, None
            if file := file or self._before.get(name):
                self.copy[name] = file
        self.flush()

    def _kept(self, name: str, descriptor: int, size: int) -> tuple[list[Piece], int]:
        """The pieces that the file still begins with, and their CRC. Ever longer ones take the place of many."""
        old = self._before.get(name)
        if old is None or old.size > size or old.seal != spelt_seal(old.size, crc := checksum(descriptor, 0, old.size)):
            return [], 0
        pieces, start = list(old.pieces), old.size
        while len(pieces) >= _FEW_PIECES and pieces[-1].length <= 2 * (size - start):
            start -= pieces.pop().length
        return pieces, crc if start == old.size else checksum(descriptor, 0, start)

    def _sent(self, name: str, descriptor: int, status: os.stat_result) -> File | None:
        size = status.st_size
        pieces, crc = self._kept(name, descriptor, size)
        start = reached = sum(piece.length for piece in pieces)

        def chunks() -> Iterator[bytes]:
            nonlocal reached, crc
            while reached < size and (chunk := os.pread(descriptor, min(size - reached, chunk_size(size)), reached)):
                reached, crc = reached + len(chunk), zlib.crc32(chunk, crc)
                yield chunk

        if size - start > _SMALL or (size > start and name.startswith(f"{CHECKPOINTS}/") and name.endswith(".pt")):
            part = self._write(self._name(os.path.basename(name)), chunks(), size - start)
            pieces.append(Piece(part, 0, size - start))
        elif size > start:
            if len(self._bundle) + size - start > CHUNK:
                self.flush()
            pieces.append(Piece(self._bundle_name, len(self._bundle), size - start))
            self._bundle += b"".join(chunks())
        now = os.fstat(descriptor)
        is_untouched = (now.st_size, now.st_mtime_ns) == (size, status.st_mtime_ns)
        if reached < size or not (is_untouched or (now.st_size >= size and checksum(descriptor, 0, size) == crc)):
            return None
        return File(spelt_seal(size, crc), tuple(pieces), not status.st_mode & stat.S_IWUSR)
