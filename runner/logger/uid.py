"""The id that loggers know a run by, when no launcher has recorded one."""

import contextlib
import uuid
from pathlib import Path

from runner.directory.names import METRICS, UID
from runner.files import atomic_write


def folder_uid(folder: Path) -> str:
    """The same for as long as the folder keeps its rows. A service would take a new run's rows for repeats."""
    if (folder / METRICS).exists():
        with contextlib.suppress(OSError, ValueError):
            return uuid.UUID((folder / UID).read_text()).hex
        return uuid.uuid5(uuid.NAMESPACE_URL, str(folder)).hex  # A folder of an earlier release is known by its path.
    uid = uuid.uuid4().hex
    with contextlib.suppress(OSError), atomic_write(folder / UID, sync=False) as file:
        file.write(uid.encode())
    return uid
