"""Gives the ranks that do not see the run's folder a copy of what they read there: its code and its checkpoints."""

import logging
import uuid
from pathlib import Path

from runner.checkpoint.catalog import with_shards
from runner.checkpoint.storage import WeightsSource
from runner.directory.names import CHECKPOINTS, CODE, IMPORTS, INPUTS, MANIFEST, OLD_CODE, listing
from runner.directory.ownership import Ownership
from runner.directory.store import RunStore
from runner.files import remove
from runner.process.carrying import carry
from runner.process.ranks import Ranks

log = logging.getLogger("runner")
_WEIGHTS, _HERE = ".init_from", ".rank-"


def _find_keepers(ranks: Ranks, copy: Path, is_apart: bool) -> dict[int, int]:
    """The ranks on one disk see one another's files."""
    token = ranks.gather("the start", uuid.uuid4().hex)[0]
    start, own = f"{_HERE}{token}-", copy / f"{_HERE}{token}-{ranks.rank}"
    if is_apart:
        copy.mkdir(parents=True, exist_ok=True)
        own.touch()
    ranks.most("the start")
    seen = [int(name.removeprefix(start)) for name in listing(copy) if name.startswith(start) and is_apart]
    keepers = ranks.gather("the start", min(seen, default=None))
    own.unlink(missing_ok=True)
    return {rank: keeper for rank, keeper in enumerate(keepers) if keeper is not None}


def _ours(folder: Path) -> list[str]:
    return [CODE, CHECKPOINTS, IMPORTS, INPUTS, MANIFEST, *filter(OLD_CODE.fullmatch, listing(folder))]


def on_each_disk(
    ranks: Ranks, folder: Path, weights: WeightsSource | None, ownership: Ownership
) -> tuple[Path, WeightsSource | None, Ownership]:
    """On all ranks. Gives each the three as they are for it."""
    is_apart = ranks.rank > 0 and not ownership.is_of(folder)
    if not ranks.most("the start", is_apart)[0]:
        return folder, weights, ownership
    copy = folder.with_name(f".{folder.name}.ranks")
    ranks.apart = _find_keepers(ranks, copy, is_apart)
    log.info("%d rank(s) do not share this disk. They send their part of each checkpoint to rank 0.", len(ranks.apart))
    if ranks.rank in ranks.apart.values():
        for name in (*_ours(copy), _WEIGHTS):
            remove(copy / name)
        (copy / CHECKPOINTS).mkdir()
    files, store = {}, RunStore(folder)
    sends_weights = weights is not None and weights.path.parent.name == CHECKPOINTS
    if ranks.rank == 0:
        names = [*store.checkpoints(), *(top for top in _ours(folder) if top != CHECKPOINTS)]
        files = {name: folder / name for top in names if not (folder / top).is_symlink() for name in store.files(top)}
        if weights and sends_weights:
            files |= {f"{_WEIGHTS}/{name}": path for name, path in with_shards(weights.path).items()}
    carry(ranks, files, set(ranks.apart.values()), copy)
    if not is_apart:
        return folder, weights, ownership
    if weights and sends_weights:
        weights = weights._replace(path=(copy / _WEIGHTS / weights.path.name).absolute())
    return copy, weights, Ownership()
