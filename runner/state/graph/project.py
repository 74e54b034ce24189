"""Which code is the experiment's own."""

import functools
import os
import sys
import sysconfig
import types
from typing import Any

from runner.inputs.packages import release_of

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_packages = {"__main__"}


def include(names: dict[str, Any]) -> None:
    """The package that holds a loop is the project's, even if it is installed. `names` are a module's globals."""
    name = str(names.get("__name__"))
    _packages.add(name if name.startswith("runner.") else name.partition(".")[0])


def owns(names: dict[str, Any]) -> bool:
    name, file = str(names.get("__name__")), names.get("__file__")
    if name in _packages or name.partition(".")[0] in _packages:
        return True
    if not isinstance(file, str) or name.partition(".")[0] == "runner":
        return False
    return not _is_installed(file)


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" in file or release_of(os.path.abspath(file)) is not None


def owns_module(name: object) -> bool:
    module = sys.modules.get(str(name))
    return isinstance(module, types.ModuleType) and owns(object.__getattribute__(module, "__dict__"))
