"""Keeps a replay from writing old weights over newer ones that the experiment saved itself, as with `torch.save`."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from runner.directory.folder import is_reserved
from runner.directory.names import ARTIFACTS, KEPT
from runner.files import OWNED, PARTIAL

log = logging.getLogger("runner")
_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors", ".pkl", ".npy", ".npz")
_MOST_BYTES, _MOST_FILES = 2**31, 200


def _saved_by_hand(folder: Path) -> Iterator[Path]:
    listing = folder / ARTIFACTS
    ours = set(listing.read_text("utf-8", "replace").splitlines()) if listing.exists() else set()
    for place, folders, names in itertools.islice(os.walk(folder), _MOST_FILES):
        folders[:] = [
            name for name in folders if not (place == str(folder) and is_reserved(name)) and OWNED not in names
        ]
        found = (Path(place, name).relative_to(folder) for name in names if name.endswith(_SUFFIXES))
        yield from (path for path in found if str(path) not in ours and not (folder / path).is_symlink())


def keep(folder: Path) -> None:
    """Copies the newest such files aside, unless a replay that did not arrive has done so."""
    if (folder / KEPT).exists():
        return
    draft, size = folder / f"{KEPT}{PARTIAL}", 0
    try:
        shutil.rmtree(draft, ignore_errors=True)
        for path in sorted(_saved_by_hand(folder), key=lambda path: -(folder / path).stat().st_mtime)[:_MOST_FILES]:
            if (size := size + (folder / path).stat().st_size) <= _MOST_BYTES:
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / path, draft / path)
        if draft.exists():
            draft.rename(folder / KEPT)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        log.warning(
            "The resume may write over files that the experiment saved itself, as no copy fits: %s",
            error,
        )


def put_back(folder: Path) -> None:
    for place, _, names in os.walk(folder / KEPT):
        for copy in (Path(place, name) for name in names):
            path = folder / copy.relative_to(folder / KEPT)
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(copy, path)
    shutil.rmtree(folder / KEPT, ignore_errors=True)
