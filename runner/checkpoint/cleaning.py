"""Which checkpoints a finished run can do without."""

import os

from runner.checkpoint.catalog import read_lasting, saved_steps, step_file
from runner.checkpoint.policy import kept
from runner.directory.names import BEST, CHECKPOINTS, LASTING, LATEST, checkpoint_of
from runner.directory.seals import stated_seal
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import exists


def _with_target(store: RunStore, link: str, otherwise: str | None) -> list[str]:
    """A link and the file that it stands for, which is a copy where the filesystem has no links."""
    path = store.folder / CHECKPOINTS / link
    return [link, os.readlink(path) if path.is_symlink() else otherwise or link]


def own_files(store: RunStore) -> list[str]:
    """The checkpoints that the runner has written, and that are as it wrote them."""
    entries = store.entries()
    listed = [name for name in entries if name.startswith(f"{CHECKPOINTS}/") and name != f"{CHECKPOINTS}/{LASTING}"]
    ours = [name for name in listed if stated_seal(store.folder / name) and store.is_ours(name, entries)]
    return sorted([*ours, *store.unfinished(CHECKPOINTS)], key=lambda name: (name.count("/"), name))


def spare_files(store: RunStore, best_file: str | None, only_best: bool) -> list[str]:
    """Raises `RunnerError` if what would stay is damaged, as an older checkpoint may then be the only sound one."""
    folder, ours = store.folder / CHECKPOINTS, own_files(store)
    has_best = best_file is not None or exists(folder / BEST)
    needed = set(_with_target(store, BEST, best_file) if has_best else [])
    if not (only_best and has_best):
        newest = next((step_file(folder, step).name for step in saved_steps(folder)), None)
        needed |= {*_with_target(store, LATEST, newest), *(n for names in read_lasting(folder).values() for n in names)}

    def going() -> list[str]:
        return [name for name in ours if checkpoint_of(name) not in needed]

    if not going():
        return []

    from runner.checkpoint import archive
    from runner.checkpoint.contents import Checkpoint
    from runner.checkpoint.shards import check_shards
    from runner.process.ranks import Ranks

    for link in [BEST] * has_best + [LATEST] * (not (only_best and has_best)):
        if not stated_seal(folder / link):
            raise RunnerError(f"{folder / link} is missing or damaged, or the runner did not write it")
        meta = Checkpoint.of(archive.read_lazily(folder / link), folder / link).meta
        if meta.shards:
            check_shards(folder, meta.shards, Ranks())
        if link == LATEST:
            # `eval` and a child run pass through the end of each earlier loop, with the best that stood there.
            for step, entry in kept(meta.catalog, keep_last=1, resumable=False).items():
                needed |= {step_file(folder, step).name, *entry.best[: None if entry.lasting else 1]}
    return going()
