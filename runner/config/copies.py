"""Many copies of one config. Unpickling makes them five times as fast as `copy.deepcopy` does."""

import io
import pickle
from typing import Any

from omegaconf import DictConfig

_COPIED = ("builtins", "collections", "omegaconf")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value).__module__.startswith(_COPIED) and not callable(value):
            return None
        self.shared.append(value)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, number: int) -> Any:
        return self._shared[number]


class Original:
    """Classes and the project's own objects are shared with the copies, as pickle may not find them by name."""

    def __init__(self, config: DictConfig) -> None:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(config)
        self._pickled, self._shared = file.getvalue(), pickler.shared

    def copy(self) -> DictConfig:
        config: DictConfig = _Unpickler(self._pickled, self._shared).load()
        return config
