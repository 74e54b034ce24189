"""The dataclasses of a structured config, so that a config that was stored as YAML has its types again."""

import contextlib
import dataclasses
import functools
import importlib
import logging
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.config.keys import Config
from runner.errors import RunnerError

Schemas = dict[str, str]
"""`module:class` by dotted key. The root's key is empty."""


def schemas_of(config: DictConfig) -> Schemas:
    def found(node: Any, key: str) -> Iterator[tuple[str, str]]:
        if not isinstance(node, DictConfig | ListConfig) or not isinstance(node._content, dict | list):
            return
        kind = node._metadata.object_type
        if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
            yield key, f"{kind.__module__}:{kind.__qualname__}"
        for name, child in node._content.items() if isinstance(node._content, dict) else enumerate(node._content):
            yield from found(child, f"{key}.{name!s}") if (key, name) != ("", "hydra") else ()

    return dict(found(config, ""))


def _schema(name: str) -> Any:
    module, _, path = name.partition(":")
    with contextlib.suppress(ImportError, AttributeError):
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    logging.getLogger("runner").warning("The config's schema %s cannot be imported, so its keys have no types.", name)
    return None


def typed(tree: Config, schemas: Schemas) -> DictConfig:
    def build(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [build(item, f"{key}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        children = {name: build(item, f"{key}.{name}") for name, item in value.items()}
        if key not in schemas or (schema := _schema(schemas[key])) is None:
            return children
        node = OmegaConf.structured(schema)
        with flag_override(node, ["struct", "readonly"], [False, False]):
            for name, child in children.items():  # Assigned: a merge would bring back what an override had removed.
                if OmegaConf.is_config(child) or not isinstance(child, dict) or f"{key}.{name}" not in schemas:
                    node[name] = child
        return node

    try:
        config = OmegaConf.create(build(tree, "") if schemas else tree)
    except OmegaConfBaseException as error:
        raise RunnerError(f"The config does not fit its schema: {error}") from None
    assert isinstance(config, DictConfig)
    OmegaConf.set_struct(config, True)
    return config
