"""A job's config as a template: its references are kept, so that a later override reaches every use."""

import contextlib
import logging
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.keys import Config, map_text, section
from runner.config.resolving import RUN_DIR, Resolution, entry_at, map_references, plain
from runner.errors import RunnerError
from runner.spelling import KEY

MOST_VALUES = 100_000
_HYDRA_FOLDER = re.compile(r"\$\{\s*hydra[:.]\s*(runtime\.output_dir|run\.dir)\s*\}")
_FROM_OUTSIDE = re.compile(r"\$\{\s*(oc\.env|now|hydra|python_version)\s*:")
_CALL = re.compile(r"\$\{\s*(?!oc\.)[\w.-]+\s*:")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:)?\s*([\w.\[\]-]+)\s*[},]")


def literal(tree: Any) -> Any:
    """Escapes resolved text, so that OmegaConf does not resolve it a second time."""
    return map_text(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), tree)


def _check_size(tree: Config) -> None:
    """References can multiply as YAML's aliases can, so count before resolving."""
    sizes: dict[tuple[str, ...], float] = {}

    def size(address: tuple[str, ...]) -> float:
        if address not in sizes:
            sizes[address] = 1  # OmegaConf reports a cycle itself.
            value: Any = tree
            for part in address:
                value = _children(value).get(part)
            inner = [(*address, part) for part in _children(value)]
            for reference in _REFERENCE.findall(value) if isinstance(value, str) else []:
                up = len(reference) - len(reference.lstrip("."))
                inner.append((*(address[:-up] if up else ()), *re.findall(r"[\w-]+", reference)))
            sizes[address] = 1 + sum(map(size, inner))
        return sizes[address]

    def _children(value: Any) -> dict[str, Any]:
        if id(value) not in children:
            items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
            children[id(value)] = {str(key): item for key, item in items}
        return children[id(value)]

    children: dict[int, dict[str, Any]] = {}
    if size(()) > MOST_VALUES:
        raise RunnerError(f"The config expands to more than its limit of {MOST_VALUES:,} values. Check its references.")


def as_written(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False, enum_to_str=True)


def make_template(written: Config, live: DictConfig) -> Config:
    """Pins what comes from outside the config (the environment, the clock, Hydra) to its value in `live`.

    A secret stays a reference, as does text that is stored as a digest. Under `runner.main`, so do the time and the
    run's folder.
    """
    adopted = section(written) is not None
    template: Config = written if adopted else map_text(lambda text: _HYDRA_FOLDER.sub("${run_dir:}", text), written)
    if "${" not in repr(template):
        return template
    _check_size(template)
    resolution = Resolution(template, cached=None if adopted else live)

    def pin(address: tuple[Any, ...], text: str) -> Any:
        outside = _FROM_OUTSIDE.search(text)
        if not outside and not (adopted and _CALL.search(text)):
            return text
        before = resolution.notes.stand_ins
        value = Resolution(template).value(address, text) if not outside else None
        pinned = resolution.value(address, text)
        if resolution.notes.stand_ins > before or pinned is text:
            return text
        if not outside:  # The project's own resolver stays a reference, unless it gives a new value each time.
            with contextlib.suppress(OmegaConfBaseException, TypeError):
                return text if repr(value) == repr(pinned) else literal(plain(entry_at(live, address)))
            return text
        if "now:" in text and address[0] != "logger":
            message = f"%s holds the time, so repeating this command starts a new run. Resume with {KEY}resume=PATH."
            logging.getLogger("runner").warning(message, ".".join(map(str, address)))
        return map_text(lambda part: part.replace(RUN_DIR, "${run_dir:}"), literal(pinned))

    return dict(map_references(pin, template))
