"""Where `torch.compile` has compiled. Its kernels follow the shapes that it met before, so a resume passes there too.

It compiles for the first shape alone, and at the second makes a kernel for all shapes, tuned to that one. At its limit
of compilations it leaves any further case uncompiled. Each of these adds up in an order of its own.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

from runner.position import Position
from runner.process.ranks import Ranks


class Compilations:
    def __init__(self, here: Callable[[], Position], ranks: Ranks) -> None:
        self.places: set[Position] = set()
        self.follow_history = False
        """Whether some case runs other kernels than it would in a process that had met nothing else."""
        self._here, self._ranks = here, ranks
        self._seen: dict[CodeType, list[Position]] = defaultdict(list)

    def _hooks(self) -> dict[int, Any]:
        """`register_bytecode_hook` would use up the number of a module's hook, and only once the compiler is loaded."""
        return getattr(sys.modules.get("torch._dynamo.convert_frame"), "_bytecode_hooks", {})

    def listen(self) -> None:
        self._hooks()[id(self)] = self._compiled

    def close(self) -> None:
        self._hooks().pop(id(self), None)

    def _compiled(self, code: CodeType, _: CodeType) -> None:
        config, traced = torch._dynamo.config, sys._getframe(1).f_locals.get("tracer_output")
        if str(torch._guards.CompileContext.current_compile_id()) == "0/0":  # The first, or the first after a reset.
            self.places, self._seen = set(), defaultdict(list)
        (seen := self._seen[code]).append(self._here())
        has_symbols = traced is None or bool(traced.output_graph.shape_env.var_to_sources)
        follows = has_symbols or len(seen) >= config.recompile_limit
        self.follow_history |= follows
        if follows or config.automatic_dynamic_shapes:
            self.places.update(seen)

    def share(self) -> None:
        """On all ranks together, since a resume takes them all one way."""
        if self._ranks.world_size > 1:
            self._take(self._ranks.gather("the places of compilations", self.state_dict()))

    def _take(self, states: Iterable[dict[str, Any]]) -> None:
        for state in states:
            self.places.update(map(tuple, state.get("places", ())))
            self.follow_history |= state.get("follow_history", False)

    def state_dict(self) -> dict[str, Any]:
        return {"places": sorted(self.places), "follow_history": self.follow_history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.places = set()
        self._take([state])
