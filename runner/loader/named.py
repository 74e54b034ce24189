"""A run's loaders, by name, as one member of its state."""

import sys
from typing import Any

from runner.errors import MisuseError, RunnerError
from runner.loader import migrations
from runner.loader.cursor import Loader, Usage, edits_of, make_whole, parts_of, whole
from runner.loader.source import Loaders, Request, source_for
from runner.loader.workers import on_the_cpu
from runner.position import Position


class NamedLoaders:
    def __init__(self, option: Loaders, usage: Usage) -> None:
        self.loaders: dict[str, Loader] = {}
        self.workers: dict[str, Any] = {}
        self.usage = usage
        self.born_inside = False
        """Whether a loader was ever made inside a loop."""
        self._option, self._alike = option, False
        self._born: dict[str, Position] = {}
        self._passing: set[str] = set()
        """Those that each iteration makes for itself."""
        self._unclaimed: dict[str, Any] = {}
        """The saved states of loaders that this process has not made yet."""

    def make(self, request: Request, here: Position, clock: int) -> Loader:
        """`clock` is that of the iteration under way."""
        name, before = request.name, self._born.get(request.name)
        if before == here == (0,):
            raise MisuseError(f"There is already a loader named {name!r}. Each needs its own name, which seeds it.")
        self._check_unused(name, clock)
        request = whole(request) if self._alike and not request.options.get("microbatches") else request
        with on_the_cpu():
            source, passes = source_for(self._option, request), 0
        # One that is made anew in each iteration counts its passes on, or it would shuffle alike each time.
        if name in self.loaders:
            passes = self.loaders[name].state_dict()["passes"]
            self.loaders[name].close()
        passes = self._unclaimed.pop(name, {"passes": passes})["passes"]
        follows = before is not None and len(here) > 1 and before[:-1] == (*here[:-2], here[-2] - 1)
        if follows and self.usage.used.get(name, 0) < clock:
            self._passing.add(name)
        elif before != here:
            self._passing.discard(name)
        self.loaders[name], self._born[name] = Loader(request, source, self.usage, passes), here
        self.born_inside |= len(here) > 1
        self.workers[name] = source.workers
        return self.loaders[name]

    def born_at(self, name: str) -> Position | None:
        return self._born.get(name)

    def read_alike(self) -> None:
        """In a run with microbatches, every rank reads all of each loader that has none."""
        self._alike = True
        for loader in self.loaders.values():
            make_whole(loader, self._option)

    def merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """One state to load from those of another number of ranks."""
        return {
            name: saved | {"sources": [each.get(name, saved)["source"] for each in states], "alike": self._alike}
            for name, saved in states[0].items()
        }

    def _lasting(self) -> list[str]:
        """The loaders that later iterations may use."""
        return [name for name in self.loaders if sys.getrefcount(self.loaders[name]) > 2 and name not in self._passing]

    def births(self) -> list[Position]:
        """Where a resume has to pass to make them."""
        return [self._born[name] for name in self._lasting()]

    def data(self) -> dict[str, Any]:
        """Their datasets and samplers, which the experiment may change."""
        own = ((name, parts_of(self.loaders[name])) for name in self._lasting())
        return {f"loader:{name}.{key}": part for name, parts in own for key, part in parts.items()}

    def streams(self) -> list[Any]:
        """Those that are read in place."""
        return [loader.dataset for loader in self.loaders.values() if edits_of(loader)]

    def edits(self) -> dict[str, dict[str, Any]]:
        """By loader, the attributes that the loop has changed in those streams."""
        return {name: edits.values() for name, loader in self.loaders.items() if (edits := edits_of(loader))}

    def end_iteration(self, position: Position, clock: int) -> None:
        for name in [name for name in self._passing if self._born[name] < (*position[:-1], position[-1] - 1)]:
            if self._born[name][: len(position) - 1] == position[:-1]:
                self._passing.remove(name)  # It has outlived its iteration after all.
        for name in self._unclaimed:
            self._check_unused(name, clock)

    def _check_unused(self, name: str, clock: int) -> None:
        if name in self._unclaimed and self.usage.used.get(name, -1) >= clock:
            raise RunnerError(
                f"Loader {name!r} was made anew in each iteration before the run was saved. This one uses it\n"
                "  without making it first, and a resume has only an older one, which may hold other data.\n"
                "  Make it at the top of every iteration that uses it, and go on with code=current.\n"
                "  Or start again with overwrite=true."
            )

    def state_dict(self) -> dict[str, Any]:
        live = {name: loader.state_dict() | {"born": self._born[name]} for name, loader in self.loaders.items()}
        return live | self._unclaimed

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unclaimed = {}
        for name, saved in state.items():
            # Where it was born among the top-level loops may change with the code.
            born = self._born.get(name)
            then = migrations.birth(saved, born or ())
            if born is not None and (born == then or len(born) == len(then) == 1):
                self.loaders[name].load_state_dict(saved)
            else:
                self._unclaimed[name], self.born_inside = saved, True

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()
