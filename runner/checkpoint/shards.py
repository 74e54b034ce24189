"""The sharded part of a checkpoint: a file for each rank, in a folder beside the checkpoint's own file.

The ranks write theirs first, so the rename of the checkpoint's file is still the one commit point. That file names the
others, by a token which is new for each save and which each of them holds too.
"""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.checkpoint import archive
from runner.directory.names import CHECKPOINTS, SHARDS
from runner.errors import DamagedError
from runner.files import patiently
from runner.process.carrying import carry
from runner.process.ranks import Ranks

Index = dict[str, Any]
"""The `folder`, the `token`, the number of `ranks`, and what `tensors` there are."""


def _file(home: Path, index: Index, rank: int) -> Path:
    return home / Path(index["folder"]).name / Path(f"rank-{rank}-{index['token']}.pt").name


def shard_names(index: Index | None) -> list[str]:
    """In the run's folder."""
    return [str(_file(Path(CHECKPOINTS), index, rank)) for rank in range(index["ranks"])] if index else []


def _open(home: Path, index: Index, rank: int) -> dict[str, Any]:
    content = patiently(archive.mapped, path := _file(home, index, rank))
    if not isinstance(content, dict) or content.get("of") != [index["token"], rank]:
        raise DamagedError(f"{path} is damaged (it is of another checkpoint)")
    return content


@dataclass
class Opened:
    tensors: dict[str, dict[str, Any]]
    files: list[dict[str, Any]]


def open_shards(home: Path, index: Index) -> Opened:
    return Opened(index["tensors"], [_open(home, index, rank) for rank in range(index["ranks"])])


def check_shards(home: Path, index: Index, ranks: Ranks) -> None:
    """The ranks share the reading, and all come to the same verdict."""
    damage = None
    try:
        for rank in range(ranks.rank, index["ranks"], ranks.world_size):
            patiently(archive.check, _file(home, index, rank))
            _open(home, index, rank)
    except DamagedError as error:
        damage = str(error)
    for found in filter(None, ranks.gather("the check of a checkpoint", damage)):
        raise DamagedError(found)


class ShardWriting:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.behind = ranks, ranks.for_thread("saves")
        """The ranks, as their writer threads reach each other."""

    def index(self, path: Path, tensors: dict[str, Any]) -> Index:
        """On all ranks together, once rank 0 has ended its last write and will prune nothing more."""
        token = self._ranks.gather("a save", uuid.uuid4().hex[:12])[0]
        return {"folder": path.stem + SHARDS, "token": token, "ranks": self._ranks.world_size, "tensors": tensors}

    def together(self, action: Callable[[], object]) -> None:
        """If `action` fails on one rank, this raises on all."""
        failure = None
        try:
            action()
        except Exception as error:
            failure = error
        causes = self.behind.gather("a write", failure and f"{failure}, on rank {self._ranks.rank}")
        for cause in filter(None, causes):
            raise failure or OSError(cause)

    def write(self, home: Path, index: Index, own: dict[str, Any]) -> None:
        path = _file(home, index, self._ranks.rank)
        path.parent.mkdir(exist_ok=True)
        archive.write(path, own | {"of": [index["token"], self._ranks.rank]})

    def deliver(self, home: Path, index: Index) -> None:
        """On all ranks. Those on other disks send their files to rank 0, whose folder so has the whole checkpoint."""
        path = _file(home, index, self._ranks.rank)
        own = {str(path.relative_to(home)): path} if self._ranks.rank in self._ranks.apart else {}
        try:
            carry(self.behind, own, [0], home)
        finally:
            for path in own.values():
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
