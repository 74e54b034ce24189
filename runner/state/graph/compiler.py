"""The globals that `torch.compile` puts into the module of each function that it compiles. They are its cache."""

import builtins
import sys
import types
from typing import Any


def globals_in(names: dict[str, Any]) -> set[str]:
    """It keeps a list of most. The rest are the modules that it imports, and the builtins of an abandoned try."""
    if (manager := getattr(sys.modules.get("torch._dynamo.utils"), "CleanupManager", None)) is None:
        return set()
    listed = (each for hooks in list(manager.instance.values.values()) for each in hooks)
    found = {each.name for each in listed if each.scope is names}
    for name, value in list(names.items()):
        if value is vars(builtins) or (type(value) is types.ModuleType and name == _alias(value)):
            found.add(name)
    return found


def _alias(module: types.ModuleType) -> str:
    return "__import_" + str(vars(module).get("__name__")).replace(".", "_dot_")
