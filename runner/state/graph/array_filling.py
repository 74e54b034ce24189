"""Gives each saved array its place: the memory of today's where that is free to write, or else new memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.state import sharded
from runner.state.graph import arrays, memory
from runner.state.graph.memory import Layout
from runner.state.graph.values import Values


class Misfit(ValueError):
    """A saved array is of another shape than today's."""

    def __init__(self, name: str, was: Any, now: Any) -> None:
        super().__init__(f"its shape was {tuple(was)}, not {tuple(now)}")
        self.place = name


class ArrayFiller:
    def __init__(self, values: Values, on_cut: Callable[[str], None]) -> None:
        """`on_cut` is told when a gradient reaches a tensor that has lost its graph."""
        self._values, self._on_cut, self._claimed = values, on_cut, values.matching.claimed
        self._moved, self._toggled = set(values.patch.listed("moved")), set(values.patch.listed("toggled"))
        self._spans = functools.cache(functools.partial(arrays.Spans, values.patch.baseline, ()))
        self._written: set[int] = set()

    def fill(self, reader: arrays.ArrayReader) -> None:
        values, claimed = self._values, self._claimed
        for numbers, layout, is_own, found in reader.stacks():
            cls = values.patch.column_of(numbers[0]).cls
            is_plain = is_own and cls in (np.ndarray, torch.Tensor) and layout.device == "cpu" and not layout.learns
            if is_plain and not values.ready[numbers].any() and claimed.keys().isdisjoint(numbers.tolist()):
                values.put_all(numbers, found)
                continue
            for number, data in zip(numbers.tolist(), found, strict=True):
                self._place(number, data, layout, is_own, is_view=False)
        for number, layout, data in reader.views(values.made.__getitem__):
            if data is None:
                values.lack(number, "a view of an array")
            else:
                self._place(number, data, layout, is_own=True, is_view=True)

    def _place(self, number: int, data: Any, layout: Layout, is_own: bool, is_view: bool) -> None:
        values, column = self._values, self._values.patch.column_of(number)
        cut = (column.data or {}).get(number - column.first)
        live = values.homed.get(number, self._claimed.get(number))
        if live is not None and data is not None and nn.parameter.is_lazy(live):
            live.materialize(data.shape, live.device, data.dtype)
        if number in values.homed:
            if data is not None and values.is_whole(number):
                self._rewrite(number, live, data, layout)
        elif column.cls is nn.UninitializedParameter and data is None and live is None:
            values.put(number, nn.parameter.UninitializedParameter())
        elif column.cls is None or (data is None and live is None):
            values.lack(number)
        elif data is None or (cut and live is not None and live.grad_fn is not None and arrays.are_equal(live, data)):
            values.put(number, live)
        elif cut:
            values.put(number, arrays.with_cut_graph(data.to(layout.device), functools.partial(self._on_cut, cut)))
        elif live is not None and not is_view and self._may_write(live, layout):
            memory.write(live, data)
            values.put(number, live if isinstance(live, np.ndarray) else live.requires_grad_(layout.learns))
        elif isinstance(live, nn.Parameter):
            live.grad, live.data = None, data.to(layout.device)
            values.put(number, live.requires_grad_(layout.learns))
        else:
            values.put(number, arrays.new_array(column.cls, data, layout, is_own))

    def _may_write(self, live: Any, layout: Layout) -> bool:
        """Whether nothing else has a claim to its memory."""
        [now], _, addresses = placement = memory.placement([live])
        if now[1:4] != layout[1:4] or not memory.fills_its_storage(live) or getattr(live, "grad_fn", None) is not None:
            return False
        if now.strides is None:
            return True
        is_free = addresses[0] not in self._written and self._spans().around(*placement.spans())[0][0] < 0
        self._written.add(addresses[0])
        return bool(is_free) and (now.device == "cpu") == (layout.device == "cpu")

    def _rewrite(self, number: int, live: Any, data: Any, layout: Layout) -> None:
        has_changed = number in self._values.rewritten
        is_local = isinstance(live, torch.Tensor) and type(data) is torch.Tensor and not sharded.is_sharded(live)
        if number in self._moved and is_local:
            live.grad, live.data = None, data.to(layout.device)
        elif tuple(live.shape) != tuple(data.shape):
            if has_changed or isinstance(live, np.ndarray) or live.requires_grad:
                raise Misfit(self._values.spell(number), data.shape, live.shape)
            live.data = data.to(live.device)
        elif has_changed or not arrays.are_equal(live, data):
            memory.write(live, data)
        if number in self._toggled:
            live.requires_grad_(layout.learns)
