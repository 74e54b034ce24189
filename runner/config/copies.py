"""Making configs quickly. OmegaConf checks each value as it is assigned, which takes seconds in a large one."""

import io
import pickle
from typing import Any

from omegaconf import AnyNode, DictConfig, ListConfig, OmegaConf

_COPIED = ("builtins", "collections", "omegaconf")
_SCALARS = (str, int, float, bool, type(None))


def create(tree: Any) -> Any:
    """`OmegaConf.create`, four times as fast."""
    if type(tree) not in (dict, list):
        return OmegaConf.create(tree)
    return _filled(tree, None, None)


def _filled(tree: Any, key: Any, parent: Any) -> Any:
    node: Any = DictConfig({}, key, parent) if type(tree) is dict else ListConfig([], key, parent)
    for name, value in tree.items() if type(tree) is dict else enumerate(tree):
        if type(name) not in (str, int) or type(value) not in (*_SCALARS, dict, list) or _is_reference(value):
            target = node  # With OmegaConf's checks.
        else:
            target = node._content
            value = _filled(value, name, node) if type(value) in (dict, list) else AnyNode(value, name, node)
        if type(tree) is dict:
            target[name] = value
        else:
            target.append(value)
    return node


def _is_reference(value: Any) -> bool:
    return type(value) is str and "${" in value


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
    """Unpickling makes copies five times as fast as `copy.deepcopy` does.

    Classes and the project's own objects are shared with the copies, as pickle may not find them by name.
    """

    def __init__(self, config: DictConfig) -> None:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(config)
        self._pickled, self._shared = file.getvalue(), pickler.shared

    def copy(self) -> DictConfig:
        config: DictConfig = _Unpickler(self._pickled, self._shared).load()
        return config
