"""A run's state may hold paths into its folder, as a trainer's best file. They follow the folder when that moves."""

import copy
from typing import Any


def relocated(value: Any, old: str, new: str) -> Any:
    if type(value) is str:
        return new + value[len(old) :] if f"{value}/".startswith(f"{old}/") else value
    if isinstance(value, dict):
        changed = copy.copy(value)  # A state dict keeps its class.
        changed.clear()
        for key, item in value.items():
            changed[relocated(key, old, new)] = relocated(item, old, new)
        return changed
    return type(value)(relocated(item, old, new) for item in value) if type(value) in (list, tuple) else value
