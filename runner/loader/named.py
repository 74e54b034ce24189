"""A run's loaders, by name, as one member of its state."""

from typing import Any

from runner.loader.cursor import Loader, Usage
from runner.loader.source import Loaders, Request


class NamedLoaders:
    def __init__(self, option: Loaders, usage: Usage) -> None:
        self.loaders: dict[str, Loader] = {}
        self.workers: dict[str, Any] = {}
        self.usage = usage
        self._option = option
        self._unclaimed: dict[str, Any] = {}
        """The saved states of loaders that this process has not made yet."""

    def make(self, request: Request) -> Loader:
        name, source = request.name, self._option.source(request)
        # One that is made anew in each iteration counts its passes on, or it would shuffle alike each time.
        before = self._unclaimed.pop(name, {"passes": 0})
        if name in self.loaders:
            before = self.loaders[name].state_dict()
            self.loaders[name].close()
        self.loaders[name] = Loader(request, source, self.usage, before["passes"])
        self.workers[name] = getattr(source, "workers", "?")
        return self.loaders[name]

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {name: loader.state_dict() for name, loader in self.loaders.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unclaimed = {name: saved for name, saved in state.items() if name not in self.loaders}
        for name in self.loaders.keys() & state.keys():
            self.loaders[name].load_state_dict(state[name])

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()
