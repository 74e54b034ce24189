"""Moves `enumerate`, `zip` and `islice` around a run's loop on, when a resume skips some of its iterations.

They are written in C, lie on their frame's stack and count for themselves. So they are found through the garbage
collector, and a count is set in their memory, once it has been seen to stand there.
"""

import ctypes
import gc
import itertools
import sys
import types
from collections import deque
from types import FrameType
from typing import Any

from runner.state.graph.outside import is_outside_module

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_COUNT_NOTHING = (filter, itertools.chain, itertools.starmap, itertools.takewhile, itertools.filterfalse)
_WRAPPERS = {enumerate, zip, map, filter, *(each for each in vars(itertools).values() if isinstance(each, type))}


def _field(wrapper: Any, number: int) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(wrapper) + object.__basicsize__ + number * _WORD)


def _sources(wrapper: Any) -> list[Any]:
    held = gc.get_referents(wrapper)
    if type(wrapper) in (zip, map, itertools.zip_longest):
        return next((list(each) for each in held if type(each) is tuple), [])
    return held


def catch_up(frame: FrameType, count: int, skipped: int) -> list[str]:
    """Called while `frame` waits for item `count` of a loop. Gives the names of the wrappers that it cannot move."""
    between, inner = set(), sys._getframe(1)
    while inner is not frame and inner.f_back is not None:
        between.add(inner)
        inner = inner.f_back
    everything = [each for each in gc.get_objects() if type(each) in _WRAPPERS or type(each) is types.GeneratorType]
    running = (each for each in everything if type(each) is types.GeneratorType and each.gi_running)
    waiting = deque(each for each in running if each.gi_frame in between)
    # Only a bar is known to give one item for each of the loop's.
    is_even = all(is_outside_module(each.gi_frame.f_globals.get("__name__")) for each in waiting if each.gi_frame)
    wrappers, stuck = [(each, _sources(each)) for each in everything if type(each) in _WRAPPERS], []
    while waiting:
        ours = waiting.popleft()
        for wrapper, sources in wrappers:
            if places := [place for place, each in enumerate(sources) if each is ours]:
                waiting.append(wrapper)
                is_moved = _move(wrapper, sources, places[0], count, skipped) and (is_even or not _counts(wrapper))
                stuck += [] if is_moved else [type(wrapper).__name__]
    return stuck


def _counts(wrapper: Any) -> bool:
    return type(wrapper) not in _COUNT_NOTHING and (type(wrapper) is not map or len(_sources(wrapper)) > 1)


def _move(wrapper: Any, sources: list[Any], place: int, count: int, skipped: int) -> bool:
    kind = type(wrapper)
    if kind is enumerate and _field(wrapper, 0).value == wrapper.__reduce__()[1][1]:
        _field(wrapper, 0).value += skipped
        return True
    if kind is itertools.islice:  # It holds its iterator, the next index, the end, the step and its count.
        fields = [_field(wrapper, number) for number in range(5)]
        if [fields[n].value for n in (0, 1, 3, 4)] != [id(sources[place]), count, 1, count]:
            return False
        fields[1].value = fields[4].value = count + skipped
        return True
    if kind not in (zip, map):
        return kind in _COUNT_NOTHING
    # Those before ours have given their items. zip puts them into a tuple of its own, if nobody else holds that.
    if place and (kind is map or count):
        return False
    for position, source in enumerate(sources):
        last = deque(itertools.islice(source, skipped), 1) if position != place else ()
        if position < place:
            if not last:
                return False
            _replace_item([each for each in gc.get_referents(wrapper) if type(each) is tuple][-1], position, last[0])
    return True


def _replace_item(pending: tuple[Any, ...], position: int, item: Any) -> None:
    before = pending[position]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    ctypes.c_ssize_t.from_address(id(pending) + tuple.__basicsize__ + position * _WORD).value = id(item)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(before))
