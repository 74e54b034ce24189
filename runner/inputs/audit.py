"""Hears which files this process opens, lists, writes and imports, through Python's audit events."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from runner.errors import RunnerError


class Listener(Protocol):
    def read(self, path: str, may_write: bool) -> None: ...
    def listed(self, path: str) -> None: ...
    def wrote(self, path: str, is_temporary: bool = False) -> None: ...
    def made_folder(self, path: str) -> None: ...
    def imported(self, path: str) -> None: ...
    def is_experiments(self, path: str) -> bool: ...


class Guard(Protocol):
    def hears(self, path: str, is_change: bool) -> bool: ...
    def before_read(self, path: str) -> None: ...
    def before_change(self, path: str, only_adds: bool, with_contents: bool) -> None: ...


_IMPORT_SYSTEM = ("importlib._bootstrap_external", "_frozen_importlib_external")
_BOOKKEEPERS = tuple(
    f"{name}."
    for name in (
        *("linecache", "importlib.metadata", "importlib_metadata"),
        *("runner.checkpoint", "runner.device", "runner.diagnostics", "runner.directory", "runner.drivers"),
        *("runner.logger", "runner.observers", "runner.snapshot", "runner.state", "runner.verify"),
    )
)
"""What these read is not read for the experiment."""
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = ("os.mkdir", "os.rename", "os.remove", "shutil.rmtree", "os.link", "os.symlink", "torch.save")
_listener: Listener | None = None
_thread = threading.local()
guard: Guard | None = None
"""Told first of what the experiment's main thread does to files of its own."""


def listen(listener: Listener | None) -> None:
    global _listener
    _listener = listener
    _install()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For what this thread opens in order to keep the record."""
    before, _thread.is_unheard = getattr(_thread, "is_unheard", False), True
    try:
        yield
    finally:
        _thread.is_unheard = before


def is_bookkeeping(is_library: Callable[[str], bool], keepers: tuple[str, ...] = _BOOKKEEPERS) -> bool:
    """Whether the event that is being heard comes from one of the modules `keepers`, directly or through libraries."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        passes_on = module.startswith(("runner.inputs.", "runner.files.", "runner.adapters."))
        if module.startswith(keepers) and not passes_on:
            return True
        if not passes_on and (module.startswith("runner.") or not is_library(frame.f_code.co_filename)):
            return False
        frame = frame.f_back
    return False


@functools.cache
def _install() -> None:
    """Once, since a hook cannot be removed."""
    sys.addaudithook(_hear)
    serialization: Any = importlib.import_module("torch.serialization")
    if writer := getattr(serialization, "_open_zipfile_writer", None):

        def announced(target: Any, *rest: Any, **named: Any) -> Any:
            sys.audit("torch.save", target)  # It opens the file from C++.
            return writer(target, *rest, **named)

        serialization._open_zipfile_writer = announced


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (listener := _listener) is not None and not getattr(_thread, "is_unheard", False):
        _thread.is_unheard = True
        try:
            index, tell = _EVENTS[event]
            if isinstance(path := arguments[index], str | bytes | os.PathLike):
                tell(listener, os.fsdecode(path), arguments)
                if guard is not None and threading.current_thread() is threading.main_thread():
                    _announce(guard, listener, event, os.path.abspath(os.fsdecode(path)), arguments)
        except (OSError, ValueError, RunnerError):  # The call itself is about to meet it, or does not depend on it.
            pass
        finally:
            _thread.is_unheard = False


def _announce(guard: Guard, listener: Listener, event: str, path: str, arguments: tuple[Any, ...]) -> None:
    flags = arguments[2] if event == "open" else os.O_TRUNC * (event in _CHANGES)
    is_change = bool(flags & _WRITES)
    if not ((is_change or event == "open") and guard.hears(path, is_change) and listener.is_experiments(path)):
        return
    if not is_change:
        guard.before_read(path)
    elif not (event in ("open", "os.mkdir") and os.path.isdir(path)):  # `tempfile` tells of opening its folder.
        guard.before_change(path, bool(flags & os.O_APPEND), with_contents=event == "shutil.rmtree")


def _is_importing() -> bool:
    caller = sys._getframe(2).f_back  # That of `_hear`.
    return caller is not None and caller.f_globals.get("__name__") in _IMPORT_SYSTEM


def _opened(listener: Listener, path: str, arguments: tuple[Any, ...]) -> None:
    flags = arguments[2]
    if flags & _WRITES:
        listener.wrote(path, is_temporary=bool(flags & os.O_EXCL))
    elif path.endswith((".py", ".pyc")) and _is_importing():
        listener.imported(importlib.util.source_from_cache(path) if path.endswith(".pyc") else path)
    else:
        listener.read(path, may_write=bool(flags & os.O_RDWR))


def _listed(listener: Listener, path: str, arguments: tuple[Any, ...]) -> None:
    if not _is_importing():
        listener.listed(path)


def _moved(listener: Listener, path: str, arguments: tuple[Any, ...]) -> None:
    listener.wrote(path)
    listener.wrote(os.fsdecode(arguments[0]), is_temporary=True)


def _removed(listener: Listener, path: str, arguments: tuple[Any, ...]) -> None:
    if arguments[1] in (None, -1):  # Otherwise the path is relative to an open folder.
        listener.wrote(path, is_temporary=True)


_EVENTS: dict[str, tuple[int, Callable[[Listener, str, tuple[Any, ...]], None]]] = {
    "open": (0, _opened),
    "sqlite3.connect": (0, lambda listener, path, _: listener.read(path, may_write=True)),
    "import": (1, lambda listener, path, _: listener.imported(path)),  # Only an extension comes with its file.
    "os.listdir": (0, _listed),
    "os.scandir": (0, _listed),
    "os.mkdir": (0, lambda listener, path, _: listener.made_folder(path)),
    "os.rename": (1, _moved),
    "os.remove": (0, _removed),
    "shutil.rmtree": (0, _removed),
    "os.link": (1, lambda listener, path, _: listener.wrote(path)),
    "os.symlink": (1, lambda listener, path, _: listener.wrote(path)),
    "torch.save": (0, lambda listener, path, _: listener.wrote(path)),
}
"""For each event, which argument is the path, and what to make of it."""
