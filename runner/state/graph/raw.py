"""Objects whose state is not in other objects, but can be read out as data and written back."""

import array
import contextlib
import ctypes
import operator
import queue
import random
import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.seeding import generators
from runner.state.digest import digest
from runner.state.graph import futures

BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_CONTAINERS: tuple[Any, ...] = ([], (), range(0), "", "é", {}, {}.values(), {}.items())
_ITERATORS = tuple(type(iter(each)) for each in _CONTAINERS)


class Raw(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]
    make: Callable[[Any, Any, torch.device], Any] | None = None
    """From the class and a state, one that `write` can fill."""
    digest: Callable[[Any], int] | None = None
    """For what is large or mostly constant: it is compared by this, and saved only once it has changed."""


def _read_numpy(generator: Any) -> dict[str, Any]:
    bits = getattr(generator, "bit_generator", generator)
    seeds = bits.seed_seq
    return {"bits": bits.state, "seeds": seeds.state if type(seeds) is np.random.SeedSequence else None}


def _write_numpy(generator: Any, state: dict[str, Any]) -> None:
    """`spawn` counts its children in the seed sequence."""
    bits = getattr(generator, "bit_generator", generator)
    bits.state = state["bits"]
    if state["seeds"] is not None and type(bits.seed_seq) is np.random.SeedSequence:
        _write_seeds(bits.seed_seq, state["seeds"])


def _write_seeds(seeds: Any, state: dict[str, Any]) -> None:
    np.random.SeedSequence.__init__(seeds, **state)


def _make_numpy(kind: Any, state: dict[str, Any], _: torch.device) -> Any:
    bits = BIT_GENERATORS[state["bits"]["bit_generator"]](0)
    return np.random.Generator(bits) if issubclass(kind, np.random.Generator) else bits


def _advance(iterator: Any, left: int) -> None:
    if left > operator.length_hint(iterator):
        raise ValueError("an iterator cannot go back")
    deque(islice(iterator, operator.length_hint(iterator) - left), 0)


def _write_memory(value: Any, state: bytes) -> None:
    memoryview(value).cast("B")[:] = state


def _write_array(value: Any, state: tuple[str, bytes]) -> None:
    value[:] = array.array(*state)


def _read_config(config: Any) -> Any:
    """A part of a config may refer to the rest."""
    with contextlib.suppress(Exception):
        return OmegaConf.to_container(config, resolve=config._get_parent() is not None)
    return OmegaConf.to_container(config)


def write_config(config: Any, state: Any) -> None:
    if _read_config(config) != state:
        for key in [key for key in config if key not in state] if isinstance(config, DictConfig) else ():
            del config[key]
        config.merge_with(state)


def _read_table(table: Any) -> dict[str, Any]:
    table = table.to_frame(table.name) if table.ndim == 1 else table
    columns = [table.iloc[:, number] for number in range(table.shape[1])]
    return {
        "columns": list(table.columns),
        "index": list(table.index) if table.index.dtype == object else np.array(table.index),
        "names": list(table.index.names),
        "data": [np.array(column) for column in columns],
        "types": [str(column.dtype) for column in columns],
    }


def write_table(live: Any, state: dict[str, Any]) -> None:
    pandas, pairs = sys.modules["pandas"], zip(state["data"], state["types"], strict=True)
    table = pandas.DataFrame({number: pandas.Series(data, dtype=kind) for number, (data, kind) in enumerate(pairs)})
    table.columns, table.index = state["columns"], pandas.Index(state["index"])
    table.index.names = state["names"]
    pandas.Series.__init__(live, table.iloc[:, 0]) if live.ndim == 1 else pandas.DataFrame.__init__(live, table)


def _make_table(kind: Any, *_: Any) -> Any:
    pandas = sys.modules["pandas"]
    return pandas.Series() if issubclass(kind, pandas.Series) else pandas.DataFrame()


def _table_digest(table: Any) -> int:
    hashes = sys.modules["pandas"].util.hash_pandas_object
    try:
        rows = hashes(table)
    except TypeError:  # A cell holds a list.
        rows = hashes(table.astype(str))
    return digest([list(map(str, getattr(table, "columns", ()))), rows.to_numpy()])


def _write_queue(value: Any, state: tuple[int, list[Any]]) -> None:
    """A thread may be waiting for it."""
    with value.mutex:
        value.unfinished_tasks += len(state[1]) - len(value.queue)
        value.queue.clear()
        value.queue.extend(state[1])
        value.not_empty.notify_all()
        value.not_full.notify_all()


def _make_queue(kind: Any, state: tuple[int, list[Any]], _: torch.device) -> Any:
    queue.Queue.__init__(made := object.__new__(kind), state[0])
    return made


def _make_python(kind: Any, *_: Any) -> Any:
    return random.Random.__new__(kind)


_KNOWN: dict[Any, Raw] = {
    (np.random.Generator, np.random.BitGenerator): Raw(_read_numpy, _write_numpy, _make_numpy),
    np.random.SeedSequence: Raw(lambda seeds: seeds.state, _write_seeds, lambda *_: np.random.SeedSequence(0)),
    np.random.RandomState: Raw(
        lambda generator: generator.get_state(legacy=False),
        generators.set_state,
        lambda _, state, __: np.random.RandomState(BIT_GENERATORS[state["bit_generator"]](0)),
    ),
    torch.Generator: Raw(
        lambda generator: (generator.get_state(), generator.device.type == "cpu"),
        lambda generator, state: generator.set_state(state[0]),
        lambda _, state, device: torch.Generator("cpu" if state[1] else device),
    ),
    random.Random: Raw(random.Random.getstate, random.Random.setstate, _make_python),
    bytearray: Raw(bytes, lambda value, state: value.__setitem__(slice(None), state), lambda *_: bytearray()),
    array.array: Raw(lambda a: (a.typecode, a.tobytes()), _write_array, lambda _, state, __: array.array(state[0])),
    queue.Queue: Raw(lambda value: (value.maxsize, list(value.queue)), _write_queue, _make_queue),
    futures.CLASSES: Raw(futures.read, futures.write, futures.make, lambda _: 0),
    _ITERATORS: Raw(operator.length_hint, _advance),
    (DictConfig, ListConfig): Raw(
        _read_config,
        write_config,
        lambda _, state, __: OmegaConf.create(state),
        lambda config: digest(OmegaConf.to_container(config)),
    ),
}


def raw_of(kind: type) -> Raw | None:
    number: Any = kind._type_ if issubclass(kind, ctypes.Array) else kind
    if issubclass(number, ctypes._SimpleCData) and number._type_ not in "zZPO":  # All but pointers.
        return Raw(bytes, _write_memory)
    if issubclass(kind, tuple(getattr(sys.modules.get("pandas"), name, ()) for name in ("DataFrame", "Series"))):
        return Raw(_read_table, write_table, _make_table, _table_digest)
    return next((raw for known, raw in _KNOWN.items() if issubclass(kind, known)), None)
