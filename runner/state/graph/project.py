"""Which code is the experiment's own."""

import sys
import sysconfig
import types
from typing import Any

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
    return not file.startswith(_LIBRARIES) and "-packages" not in file


def owns_module(name: object) -> bool:
    module = sys.modules.get(str(name))
    return isinstance(module, types.ModuleType) and owns(object.__getattribute__(module, "__dict__"))
