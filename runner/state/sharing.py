"""Tensors that shared their memory when they were saved share it again after a restore."""

from collections import defaultdict
from typing import Any

import torch

from runner.state.modules import memory_of


class Sharing:
    """A checkpoint stores such tensors once. Writing one in place, or moving them to a card, would part them."""

    def __init__(self) -> None:
        self._takers: dict[Any, list[tuple[torch.Tensor, bool]]] = defaultdict(list)

    def note(self, saved: Any, live: Any, in_place: bool) -> None:
        if isinstance(live, torch.Tensor) and (memory := memory_of(saved)) and memory_of(live.data):
            self._takers[memory].append((live, in_place))

    def join(self) -> None:
        for takers in self._takers.values():
            first = next((live for live, in_place in takers if in_place), takers[0][0])
            for live, in_place in takers:
                is_apart = not in_place and live.data_ptr() != first.data_ptr()
                if is_apart and (live.dtype, live.device) == (first.dtype, first.device):
                    live.data = first.data
