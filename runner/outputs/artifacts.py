"""The experiment's own files in the run's folder."""

import gzip
import json
import pickle
from pathlib import Path
from typing import Any

import torch

from runner.directory.manifest import FROM_LATER, Listed
from runner.directory.names import is_reserved
from runner.directory.ownership import Ownership
from runner.directory.store import RunStore
from runner.errors import MisuseError, suggest
from runner.files import atomic_write, retried, revive, strict
from runner.inexact import inexact
from runner.outputs.image import Image, read_png
from runner.outputs.values import to_json

_SUFFIXES = (".pkl", ".pickle", ".pkl.gz", ".pickle.gz", ".json", ".pt", ".pth", ".png")


def checked(name: str | Path) -> Path:
    path = Path(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not str(path).isprintable():
        raise MisuseError(f"The artifact {str(name)!r} must be a relative path inside the run's folder.")
    if is_reserved(path.parts[0]):
        raise MisuseError(f"{path.parts[0]} belongs to the runner. Give the artifact another name.")
    if not path.name.endswith(_SUFFIXES):
        raise MisuseError(f"The suffix of {path} sets its format, and must be one of {', '.join(_SUFFIXES)}.")
    return path


def save(store: RunStore, name: str | Path, value: Any, ownership: Ownership, step: int | None) -> Path:
    """With no `step` it is saved on the way of a resume, which puts the stored version back."""
    relative = checked(name)
    ownership.check()
    path = store.folder / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    note = store.note(str(relative)) if step is None else str(step)
    store.begin(str(relative))
    with atomic_write(path) as file:
        if path.suffix == ".json":
            try:
                file.write(json.dumps(strict(to_json(value)), indent=2).encode() + b"\n")
            except TypeError as error:
                raise MisuseError(f"{relative} cannot hold {error}. Save it as .pkl or .pt.") from None
        elif path.suffix == ".png":
            file.write(Image(value).encode())
        elif path.suffix == ".gz":
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                pickle.dump(value, packed)
        elif path.suffix in (".pt", ".pth"):
            torch.save(value, file)
        else:
            pickle.dump(value, file)
        ownership.check()  # Writing may have taken long.
    store.seal(str(relative), note=note)
    return path


def find(folders: list[Path], name: str | Path) -> Path:
    relative = checked(name)
    path = next((folder / relative for folder in folders if (folder / relative).is_file()), None)
    if path is None:
        known = RunStore(folders[-1]).artifacts()
        raise FileNotFoundError(f"{folders[-1]} has no artifact {relative}. {suggest(str(relative), known)}")
    return path


def mark_if_from_later(store: RunStore, name: str | Path) -> None:
    if store.entries().get(str(Path(name)), Listed("")).note == FROM_LATER:
        inexact(f"It went back to an earlier step of its parent, and loaded {name}, which the parent saved after that.")


def load(path: Path, suffix: str) -> Any:
    return retried(lambda: _read(path, suffix))


def _read(path: Path, suffix: str) -> Any:
    if suffix == ".json":
        return revive(json.loads(path.read_bytes()))
    if suffix == ".png":
        return torch.from_numpy(read_png(path)).permute(2, 0, 1)
    if suffix in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=False)
    with gzip.open(path) if suffix == ".gz" else open(path, "rb") as file:
        return pickle.load(file)
