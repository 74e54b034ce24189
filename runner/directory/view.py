"""A stand-in for a run's folder, for code that may read the run's files and must change none."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner.directory import foreign
from runner.directory.names import CHECKPOINTS, listing
from runner.directory.store import RunStore
from runner.errors import RunnerError


def _stamps(view: Path) -> dict[Path, tuple[int, int]]:
    paths = (Path(place, name) for place, _, names in os.walk(view) for name in names)
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths if not path.is_symlink()}


@contextlib.contextmanager
def viewing(folder: Path, output: str, keeps: bool) -> Iterator[Path]:
    """The experiment's files are copies there, and the runner's are links. If it `keeps` what is written there, that
    goes into the run's folder `output`."""
    names = (*foreign.files(folder), *RunStore(folder).artifacts())
    copied = {Path(name) for name in names if not name.startswith(f"{output}/") and not (folder / name).is_symlink()}
    made = {Path(CHECKPOINTS), *(parent for name in copied for parent in name.parents), Path()}
    with tempfile.TemporaryDirectory(prefix="runner-eval-") as scratch:
        view = Path(scratch)
        for place in sorted(made):
            (view / place).mkdir(exist_ok=True)
            for name in {place / name for name in listing(folder / place)} - made:
                if name in copied and (folder / name).is_file():
                    _copy(folder / name, view / name)
                else:
                    (view / name).symlink_to(folder / name)
        before = _stamps(view)
        try:
            yield view
        finally:
            for path in (path for path, stamp in _stamps(view).items() if keeps and before.get(path) != stamp):
                (destination := folder / output / path.relative_to(view)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, destination)


def _copy(source: Path, destination: Path) -> None:
    try:
        shutil.copy2(source, destination)
    except FileNotFoundError:  # A live run may have deleted it.
        pass
    except OSError as error:
        raise RunnerError(
            f"Your code works on copies of the run's own files here, and {source} cannot be copied: {error.strerror}.\n"
            "  Set TMPDIR to a folder with more room."
        ) from None
