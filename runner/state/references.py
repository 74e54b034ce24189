"""Whether the experiment can still reach an object."""

import gc
import sys
import types
from collections import Counter
from collections.abc import Iterable
from typing import Any

_CONSTANT = (type(None), int, float, complex, str, bytes, type, types.ModuleType, types.FunctionType)
_MOST_OBJECTS = 500


def is_only_held_by(table: dict[str, Any], key: str, tables: Iterable[dict[Any, Any]]) -> bool:
    """Whether every reference to `table[key]`, and to all that it holds, comes from itself or from `tables`.

    The second part matters: nobody holds the list in `run.track(models=[a, b])`, but it must still be saved.
    """
    found, inside = [table[key]], Counter(id(each) for own in tables for each in own.values())
    seen = {id(found[0])}
    for index in range(_MOST_OBJECTS):
        if index == len(found):
            # The two more are those of `found` and of the call.
            return all(sys.getrefcount(found[n]) <= inside[id(found[n])] + 2 for n in range(len(found)))
        _add_parts(found[index], found, seen, inside)
    return False


def _add_parts(value: Any, found: list[Any], seen: set[int], inside: Counter[int]) -> None:
    for part in gc.get_referents(value):
        if not isinstance(part, _CONSTANT) and not (type(part) is tuple and not gc.is_tracked(part)):
            inside[id(part)] += 1
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
