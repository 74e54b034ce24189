"""What can be seen of an object whose state cannot be saved: enough to tell that it is no longer the same."""

import gc
import itertools
import pickle
import types
import warnings
import zlib
from typing import Any

from runner.state.digest import digest
from runner.state.graph import outside
from runner.state.graph.kinds import Form, class_of, kind_of

_GENERATORS_DEPTH = 3


class _Summing:
    crc = 0

    def write(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)


class _Pickler(pickle.Pickler):
    """It takes an object that the walk can enter for a constant, since that one's changes are found anyway."""

    def __init__(self, file: Any, root: Any, depth: int) -> None:
        super().__init__(file, 4)
        self._root, self._depth, self.fast = root, depth, True

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if value is self._root or kind_of(kind).form is Form.ATOM or isinstance(value, type):
            return None
        if kind is types.GeneratorType:
            return f"generator {opaque_digest(value, self._depth - 1)}"
        is_data = kind.__module__ in ("builtins", "itertools", "copyreg") or kind.__module__.startswith("numpy")
        return None if is_data and kind is not types.FunctionType else kind.__name__


def opaque_digest(value: Any, depth: int = _GENERATORS_DEPTH) -> int | None:
    """Equal for equal states, in any process. None if nothing can be seen."""
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        if value.gi_running or not depth or (frame and outside.is_outside_module(frame.f_globals.get("__name__"))):
            return None
        held = (each for each in _held_by(value) if kind_of(class_of(each)).form in (Form.ATOM, Form.RAW, Form.OPAQUE))
        return digest([frame and frame.f_lasti, [_state_of(each, depth - 1) for each in held]])
    if isinstance(value, itertools.count | itertools.repeat):
        return digest(repr(value).partition(" at 0x")[0])
    if callable(value) or hasattr(type(value), "state_dict"):
        return None
    summing = _Summing()
    try:
        with warnings.catch_warnings(action="ignore"):
            _Pickler(summing, value, depth).dump(value)
    except Exception:
        return None
    return summing.crc


def _held_by(generator: Any) -> list[Any]:
    """Its variables, and the iterators of its open loops."""
    held = gc.get_referents(generator)
    return [part for each in held for part in (gc.get_referents(each) if type(each) is types.CellType else [each])]


def _state_of(value: Any, depth: int) -> Any:
    kind = kind_of(class_of(value))
    if kind.form is Form.ATOM:
        return value
    return (kind.raw.digest or kind.raw.read)(value) if kind.raw else opaque_digest(value, depth)
