"""What someone else's trainer, or a function with no loop of ours, keeps in a run's folder."""

import itertools
import os
from pathlib import Path

from runner.directory.folder import is_reserved
from runner.directory.names import ARTIFACTS, CHECKPOINTS, LOCK, METRICS, listing

EARLIER = ".earlier-"
_SUFFIXES = (".ckpt", ".pt", ".pth", ".tar", ".bin", ".safetensors", ".distcp")


def entries(folder: Path) -> list[Path]:
    names = (name for name in listing(folder) if name in (CHECKPOINTS, METRICS) or not is_reserved(name))
    paths = (folder / name for name in sorted(names) if not name.startswith(EARLIER))
    return [path for path in paths if not (path / LOCK).exists()]  # Runs may lie in a named run's folder.


def checkpoints(folder: Path) -> list[Path]:
    """The entries that are, or hold, files of weights. What `run.save` wrote is the runner's."""
    saved = (folder / ARTIFACTS).read_text("utf-8", "replace").splitlines() if (folder / ARTIFACTS).exists() else []

    def holds(path: Path) -> bool:
        inner = (Path(place, name) for place, _, names in itertools.islice(os.walk(path), 200) for name in names)
        weights = (each for each in itertools.chain([path], inner) if each.name.endswith(_SUFFIXES))
        return any(str(each.relative_to(folder)) not in saved for each in weights)

    return list(filter(holds, entries(folder)))
