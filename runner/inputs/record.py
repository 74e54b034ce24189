"""`.inputs.jsonl`. Each line sets some fields of one input, so any process may append, and a kill loses none."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.config.secrets import reveal
from runner.directory.names import INPUTS
from runner.directory.seals import seal_of_bytes
from runner.directory.store import RunStore
from runner.files import MISSING, patiently

FILE, CODE, PACKAGE = "file", "code", "package"
NAMES, SIZES = "names", "sizes"
"""A folder, by the names in it, or by those and the sizes of its files."""
DESTINATION = "destination"
"""A path in the config at or below which the run writes. There, only what it is seen to read is an input."""
OUTPUT = "output"
"""A path that the run has written, and so is no input."""
HASHED_BYTES = 2**30


@dataclasses.dataclass(slots=True)
class Input:
    kind: str
    name: str
    """A package's name or a path, which may be relative to the project, with a mask for each secret."""
    digest: str = ""
    """A package's version. Empty while a file waits to be hashed."""
    size: int = 0
    stamp: str = ""
    """The file's times. While they stay the same, so does its content."""
    hashed: int = 0
    """How many bytes the digest is of."""
    rank: int = 0
    """The one that is to hash it, since a disk may be local to a machine."""
    read: bool = False
    """Whether the run was seen to open it for reading alone."""
    under: str = ""
    """The path in the config that led to it."""


_FIELDS = {field.name: field.type for field in dataclasses.fields(Input)}


class InputRecord:
    def __init__(self, run: Path, project: Path | None = None) -> None:
        """With a `project`, inputs are looked up by their absolute paths, and otherwise by their names."""
        self.path, self._project = run / INPUTS, project and str(project)
        self.entries: dict[tuple[str, str], Input] = {}
        self.unhashed: dict[str, Input] = {}
        self._spent: Counter[bool] = Counter()
        self._written_in: set[str] = set()
        self._offset, self._is_torn = 0, False
        self.refresh()

    def locate(self, name: str) -> str:
        if self._project is None:
            return name
        return os.path.normpath(os.path.join(self._project, reveal(name) if "<" in name else name))

    def refresh(self) -> None:
        """Takes in what has been appended since the last look."""
        try:
            content = patiently(self._rest, self.path)
        except (*MISSING, IsADirectoryError):
            return
        whole = content[: content.rfind(b"\n") + 1]
        for line in whole.splitlines():
            self._take(line)
        self._offset, self._is_torn = self._offset + len(whole), len(whole) < len(content)

    def _rest(self, path: Path) -> bytes:
        with open(path, "rb", buffering=0) as file:
            file.seek(self._offset)
            return file.readall()

    def _take(self, line: bytes) -> None:
        try:
            fields = json.loads(line)
            kind, name = fields["kind"], fields["name"]
        except (ValueError, KeyError, TypeError):  # Torn by a kill.
            return
        if any(type(value) is not _FIELDS.get(key) for key, value in fields.items()):
            return
        place = name if kind == PACKAGE else self.locate(name)
        entry = self.entries.setdefault((kind, place), Input(kind, name))
        self._spent[entry.size > HASHED_BYTES] -= entry.hashed
        for key, value in fields.items():
            setattr(entry, key, value)
        self._spent[entry.size > HASHED_BYTES] += entry.hashed
        if kind == OUTPUT:
            self._written_in.add(os.path.dirname(place))
        elif entry.hashed and not entry.digest:
            self.unhashed[place] = entry
        elif kind == FILE:
            self.unhashed.pop(place, None)

    def append(self, kind: str, name: str, **fields: Any) -> None:
        with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
            file.write(b"\n" * self._is_torn + _line({"kind": kind, "name": name, **fields}))
        self.refresh()

    def bytes_to_hash(self, size: int) -> int:
        """Files of over a GiB have a GiB of their own, so that one of them does not crowd out the labels beside it."""
        return max(0, min(size, HASHED_BYTES - self._spent[size > HASHED_BYTES]))

    def counts(self, place: str, entry: Input) -> bool:
        """Whether it is an input, for all that is known by now."""
        if entry.kind in (DESTINATION, OUTPUT) or (OUTPUT, place) in self.entries:
            return False
        if entry.kind in (NAMES, SIZES) and place in self._written_in:
            return False
        return entry.read or not entry.under or (DESTINATION, self.locate(entry.under)) not in self.entries

    def inputs(self) -> Iterator[tuple[str, Input]]:
        """Each with its place."""
        return ((place, entry) for (_, place), entry in list(self.entries.items()) if self.counts(place, entry))

    def without(self, dropped: list[Input]) -> bytes:
        """The content of a record that has never heard of `dropped`."""
        gone = set(map(id, dropped))
        kept = (dataclasses.asdict(entry) for entry in self.entries.values() if id(entry) not in gone)
        return b"".join(_line({key: value for key, value in fields.items() if value}) for fields in kept)


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _content(run: Path) -> bytes:
    try:
        return patiently(Path.read_bytes, run / INPUTS)
    except (*MISSING, IsADirectoryError):
        return b""


def note_inputs(store: RunStore) -> None:
    """Puts into the manifest how the record begins, so that a loss of any part of that shows."""
    store.keep(INPUTS, note=seal_of_bytes(_content(store.folder)))


def is_damaged(run: Path) -> bool:
    note = RunStore(run).note(INPUTS)
    size = note.partition(":")[0]
    return size.isdecimal() and seal_of_bytes(_content(run)[: int(size)]) != note
