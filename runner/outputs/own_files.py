"""Keeps a replay from writing old versions over the files that the experiment saved itself, as with `torch.save`."""

import os
import shutil
from pathlib import Path

import psutil

from runner.directory import foreign
from runner.directory.names import KEPT
from runner.errors import RunnerError
from runner.files import PARTIAL


def _closed(folder: Path, names: list[str]) -> list[str]:
    """A file that the experiment holds open, such as a log, goes on from what the replay writes."""
    held = {each.path for each in psutil.Process().open_files()} if names else set()
    return [name for name in names if os.path.realpath(folder / name) not in held]


def keep(folder: Path) -> None:
    """Copies them aside, unless a replay that did not arrive has done so."""
    if (folder / KEPT).exists():
        return
    draft = folder / f"{KEPT}{PARTIAL}"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        for name in _closed(folder, foreign.files(folder)):
            if (folder / name).is_file() and not (folder / name).is_symlink():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, draft / name)
        if draft.exists():
            draft.rename(folder / KEPT)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunnerError(
            f"A resume runs code again that may write over your own files in {folder}, and they cannot be\n"
            f"  copied first: {error.strerror}. Make room, or move the largest out of the folder."
        ) from None


def put_back(folder: Path) -> None:
    kept = folder / KEPT
    copies = [str(Path(place, name).relative_to(kept)) for place, _, names in os.walk(kept) for name in names]
    for name in _closed(folder, copies):
        path = folder / name
        if not path.exists() or path.stat().st_mtime_ns != (kept / name).stat().st_mtime_ns:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(kept / name, path)  # `checkpoints` may be on another disk.
    shutil.rmtree(kept, ignore_errors=True)
