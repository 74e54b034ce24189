"""Reading a file whose content goes into a page."""

import errno
import os
from pathlib import Path

from runner.files import retried


def read_inside(folder: Path, name: str) -> bytes:
    """A page is shown to others, so a link must not bring a file from outside the run into it."""
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise OSError(errno.EACCES, "It leads out of the run's folder", str(folder / name))
    return retried(path.read_bytes)
