"""Where inputs may lie: anywhere but in the folders of the system, of Python, of libraries' caches and of the run."""

import contextlib
import getpass
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner.snapshot.sources import PACKAGE

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run", "/lib", "/lib64", "/bin", "/var/cache", "/var/run", "/System")
_MOUNTS = ("/dev/shm", "/run/media")
_INSTALLED = ("lib", "lib64", "bin", "include", "etc", "ssl")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "PYTHONPYCACHEPREFIX", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_HOME"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"),
)


def upward(path: str) -> Iterator[str]:
    """An absolute path, and each folder above it but the root."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


def site_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages())


def _caches() -> Iterator[str]:
    yield from filter(None, map(os.environ.get, _CACHE_VARIABLES))
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        yield os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")


class Places:
    """The nearest folder above a path that is listed here decides, so a project may lie in any of them."""

    def __init__(self, project: Path, run: Path) -> None:
        self._home = os.path.expanduser("~")
        prefixes = {"/usr", "/usr/local", sys.prefix, sys.base_prefix} - {str(project)}
        self._shared = {os.path.join(prefix, "share") for prefix in prefixes}
        installed = [os.path.join(prefix, name) for prefix in prefixes for name in _INSTALLED]
        python: list[str | Path] = [sysconfig.get_path("stdlib"), *site_folders(), PACKAGE]
        self._admitted: dict[str, bool] = {}
        self._list([*_SYSTEM, *installed, *self._shared, *python, *_caches()], admitted=False)
        self._list([*_MOUNTS, project], admitted=True)
        self._list([run], admitted=False)
        self._broad = {"/"} | {
            above for each in (project, run, self._home, tempfile.gettempdir()) for above in upward(str(each))
        }

    def _list(self, paths: list[str | Path], admitted: bool) -> None:
        for path in map(str, paths):
            self._admitted[os.path.abspath(path)] = self._admitted[os.path.realpath(path)] = admitted

    def _nearest(self, path: str) -> tuple[str, bool]:
        for place in upward(path):
            if place in self._admitted:
                return place, self._admitted[place]
            above, _, name = place.rpartition("/")
            if name == ".git" or (above == self._home and name.startswith(".")):  # Where programs keep their own.
                return place, False
        return "/", True

    def admits(self, path: str) -> bool:
        return self._nearest(path)[1]

    def admit_named(self, path: str) -> bool:
        """For a path in the config, which may be a data set that a system package has installed."""
        if self._nearest(path)[0] in self._shared:
            self._admitted[path] = True
        return self.admits(path) and not self.is_broad(path)

    def is_broad(self, folder: str) -> bool:
        """Whether it holds the project, the run, the home folder or the temporary one, and so changes all the time."""
        return folder in self._broad
