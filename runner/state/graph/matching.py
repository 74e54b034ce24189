"""Pairs the new objects of a patch with those that the way to the checkpoint has made again.

Such an object is filled in place where something out of reach may hold it: a `with` block, DDP, a CUDA graph. A tensor
or a container that merely stands in the same place may be anybody's, so that is left alone.
"""

import enum
from collections import deque
from typing import Any

import numpy as np
import torch

from runner.state.graph import parts
from runner.state.graph.encoding import OBJECT, OUTSIDE
from runner.state.graph.kinds import ITEMS, MEMBERS, Form, class_of, inner_module, is_instance, kind_of
from runner.state.graph.patch import Patch

_LONGEST = 4096
OWN_THEIR_PARTS = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)


class Claim(enum.IntEnum):
    """What may be filled in place."""

    NOTHING = 0
    INSTANCES = 1
    THIS = 2
    """This object, whatever it is, and the instances below it."""
    ALL = 3


class Matching:
    def __init__(self, patch: Patch, made: np.ndarray, ready: np.ndarray) -> None:
        self.claimed: dict[int, Any] = {}
        self.alike: dict[int, Any] = {}
        """What stands in the same place and is of the same class, claimed or not."""
        self._patch, self._made, self._ready = patch, made, ready
        self._taken: set[int] = set()
        self._waiting: deque[tuple[int, Any, Claim]] = deque()

    def root(self, number: int, live: Any, claim: Claim) -> None:
        self._waiting.append((number, live, claim))
        self._work()

    def below(self, live: Any, section: int, keys: np.ndarray, values: np.ndarray, claim: Claim) -> None:
        self._push(live, section, keys, values, claim)
        self._work()

    def _push(self, live: Any, section: int, keys: np.ndarray, values: np.ndarray, claim: Claim) -> None:
        kind = kind_of(class_of(live))
        is_data = len(values) > _LONGEST and (section == ITEMS or claim < Claim.ALL)
        if section == MEMBERS or section not in kind.sections or is_data or self._ready[values].all():
            return
        _, names, held = parts.read(kind, section, [live])
        table = dict(enumerate(held) if names is None else zip(names, held, strict=True))
        for position, value in enumerate(values.tolist()):
            key: Any = position
            if len(keys):
                number = int(keys[position])
                key = self._made[number] if self._ready[number] else self.claimed.get(number, self)
                key = names[position] if key is self and names and position < len(names) else key
            if not self._ready[value] and key in table:
                self._waiting.append((value, table[key], claim))

    def _work(self) -> None:
        while self._waiting:
            number, live, claim = self._waiting.popleft()
            column = self._patch.column_of(number)
            if column.role not in (OBJECT, OUTSIDE) or number in self.claimed or number in self._patch.homes:
                continue
            is_lazy = torch.nn.parameter.is_lazy(live) or getattr(type(live), "cls_to_become", None) is not None
            if not (column.holds(live) or is_lazy):
                if (inner := inner_module(live)) is not live:
                    self._waiting.append((number, inner, claim))
                continue
            is_first, kind = number not in self.alike, kind_of(class_of(live))
            self.alike.setdefault(number, live)
            is_needed = kind.form is Form.OPAQUE or (kind.raw is not None and kind.raw.make is None)
            is_free = id(live) not in self._taken and id(live) not in self._patch.baseline.index
            if is_free and (is_needed or claim >= Claim.THIS or (claim and is_instance(live))):
                self.claimed[number] = self.alike[number] = live
                self._taken.add(id(live))
                is_owner = claim is Claim.ALL or isinstance(live, OWN_THEIR_PARTS)
                claim, is_first = Claim.ALL if is_owner else Claim.INSTANCES, True
            elif not is_free:
                claim = Claim.NOTHING
            for part in self._patch.parts_of(number) if is_first else ():
                self._push(live, *part, claim)
