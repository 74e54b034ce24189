"""The dataclasses of a structured config, so that a config that was stored as YAML has its types again."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.config.copies import create
from runner.config.keys import Config
from runner.errors import RunnerError
from runner.spelling import PROGRAM

Schemas = dict[str, str]
"""`module:class` by dotted key. The root's key is empty."""
_composed: dict[tuple[str, str], Any] = {}
"""By key and name, the classes of the configs that this process has composed."""


def _classes(node: Any, key: str = "") -> Iterator[tuple[str, str, Any]]:
    """The key, the name and the class of each schema."""
    if not isinstance(node, DictConfig | ListConfig) or not isinstance(node._content, dict | list):
        return
    kind: Any = node._metadata.object_type
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        yield key, f"{kind.__module__}:{kind.__qualname__}", kind  # type: ignore[union-attr]
    for name, child in node._content.items() if isinstance(node._content, dict) else enumerate(node._content):
        yield from _classes(child, f"{key}.{name!s}") if (key, name) != ("", "hydra") else ()


def schemas_of(config: DictConfig) -> Schemas:
    found = {(key, name): kind for key, name, kind in _classes(config)}
    _composed.update(found)
    return dict(list(found))


def _registered(group: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for entry in group.values():
        yield from _registered(entry) if isinstance(entry, dict) else _classes(entry.node)


def _schema(key: str, name: str) -> Any:
    """A class that a function has made cannot be imported, but Hydra has it."""
    module, _, path = name.partition(":")
    with contextlib.suppress(ImportError, AttributeError):
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    registered = {kind for _, each, kind in _registered(ConfigStore.instance().repo) if each == name}
    if len(registered) == 1:
        return registered.pop()
    if (key, name) in _composed:
        return _composed[key, name]
    raise RunnerError(
        f"The config's schema {name} cannot be imported, and without it the keys would lose their types.\n"
        f"  Put the class back, or repeat the run's own command, which `python {PROGRAM} show RUN` prints."
    )


def typed(tree: Config, schemas: Schemas) -> DictConfig:
    def build(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [build(item, f"{key}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        children = {name: build(item, f"{key}.{name}") for name, item in value.items()}
        if key not in schemas:
            return children
        node = OmegaConf.structured(_schema(key, schemas[key]))
        with flag_override(node, ["struct", "readonly"], [False, False]):
            for name, child in children.items():  # Assigned: a merge would bring back what an override had removed.
                if OmegaConf.is_config(child) or not isinstance(child, dict) or f"{key}.{name}" not in schemas:
                    node[name] = child
        return node

    try:
        config = create(build(tree, "") if schemas else tree)
    except OmegaConfBaseException as error:
        raise RunnerError(f"The config does not fit its schema: {error}") from None
    assert isinstance(config, DictConfig)
    OmegaConf.set_struct(config, True)
    return config
