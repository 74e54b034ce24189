"""A run's checkpoints as files: their place in the manifest, their links, and which of them may go."""

import logging
from collections.abc import Collection, Iterable

from runner.checkpoint.catalog import AHEAD, AHEAD_FOR_GOOD, Catalog, write_lasting
from runner.checkpoint.storage import Storage
from runner.directory.names import BEST_FILE, CHECKPOINTS, DAMAGED, STEP_FILE, checkpoint_of, step_of
from runner.directory.seals import stated_seal
from runner.directory.store import RunStore
from runner.files import exists

log = logging.getLogger("runner")


def _path(name: str) -> str:
    return f"{CHECKPOINTS}/{name}"


class CheckpointFiles:
    """Names are those in `checkpoints/`."""

    def __init__(self, store: RunStore, storage: Storage) -> None:
        self._store, self._storage = store, storage

    def is_ours(self, name: str) -> bool:
        return self._store.is_ours(_path(name))

    def was_written_over(self, name: str) -> bool:
        return (self._store.folder / _path(name)).is_file() and not self.is_ours(name)

    def begin(self, name: str, shards: list[str]) -> None:
        self._store.make_room(_path(name))
        self._store.begin(_path(name), *shards, sync=True)

    def written(self, name: str, shards: list[str]) -> None:
        self._store.seal(_path(name))
        self._store.delete(path for path in self._shards() if checkpoint_of(path) == name and path not in shards)

    def _shards(self) -> list[str]:
        return [path for path in self._store.entries() if path.startswith(_path("")) and path.count("/") > 1]

    def adopt(self, read: Collection[str], named: Collection[str]) -> None:
        """Lists the checkpoints that have been `read` as the run's, and those that these have `named` and that end as
        only the runner's do. A kill, or a lost manifest, may have left them out."""
        doubtful = [path for path in self._store.checkpoints() if not self._store.is_ours(path)]
        self._store.seal(
            *(
                path
                for path in doubtful
                if path in map(_path, read) or (checkpoint_of(path) in named and stated_seal(self._store.folder / path))
            )
        )

    def set_damaged_aside(self, name: str) -> None:
        if exists(path := self._store.folder / _path(name)):
            log.warning("%s is set aside as %s", path, self._store.set_aside(_path(name), DAMAGED).name)

    def leave_ahead(self, names: Iterable[str], for_good: bool) -> None:
        self._store.annotate(map(_path, names), AHEAD_FOR_GOOD if for_good else AHEAD)

    def link(self, link: str, target: str | None) -> None:
        if target is not None:
            self._store.point(_path(link), _path(target))
        elif (path := self._store.folder / _path(link)).is_symlink():
            path.unlink()
        else:
            self._store.delete([_path(link)])

    def delete(self, names: Iterable[str]) -> None:
        entries = self._store.entries()
        for path in self._store.delete([p for p in map(_path, names) if p in entries], self._storage.delete):
            log.warning("%s is not as the runner wrote it, so it is not deleted.", self._store.folder / path)

    def delete_unfinished(self) -> None:
        self._store.delete(self._store.unfinished(CHECKPOINTS))

    def prune(self, catalog: Catalog, best: Collection[str]) -> None:
        write_lasting(self._store, catalog)
        needed = {*best, *(f"step-{step}.pt" for step in catalog), *(n for each in catalog.values() for n in each.best)}
        notes = {path.removeprefix(_path("")): entry.note for path, entry in self._store.entries().items()}
        behind = max(catalog, default=-1) < max((step_of(n) for n, note in notes.items() if note == AHEAD), default=0)
        staying = (AHEAD_FOR_GOOD, AHEAD) if behind else (AHEAD_FOR_GOOD,)
        names = (name for name in notes if STEP_FILE.fullmatch(name) or BEST_FILE.fullmatch(name))
        self.delete(name for name in names if name not in needed and notes[name] not in staying)
        folder = self._store.folder / CHECKPOINTS
        self._store.delete(
            path
            for path in self._shards()
            if not any(exists(folder / (checkpoint_of(path) + ending)) for ending in ("", DAMAGED))
        )
        self._store.compact()
