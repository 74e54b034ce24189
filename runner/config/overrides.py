"""Overrides as they were meant, where Hydra alone would take text for a number, or a number for text.

Hydra reads a value without a look at its key, so the revision 695e0514 is infinity and the version 1.10 is 1.1.
And it reads every step of a key as text, so `weights.1` misses the key 1.
"""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, QuotedString
from hydra.errors import HydraException
from omegaconf import Container, DictConfig, ListConfig, Node, OmegaConf, StringNode, open_dict
from omegaconf._utils import is_dict_annotation

from runner.config.keys import RUNNER_KEYS
from runner.config.yaml_text import HASH
from runner.errors import RunnerError

_NUMERAL = re.compile(r"(?<=[=,:\[( ])[+-]?\.?\d[\d_.]*(?:[eE][+-]?\d+)?(?=$|[,\])} ])")
_USUAL_NUMBER = re.compile(r"-?(\d(\.\d+)?[eE][+-]?\d\d?|[\d.]+[eE]-\d+|\d{1,3}(_\d{3})+)")
"""As in 1e-3 and 10_000, which replace a default such as `auto`."""
_NAMES = ("name", "init_from", "runner.name", "runner.init_from")
_apply = ConfigLoaderImpl._apply_overrides_to_config

Address = tuple[str, ...]


def parse(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


def _key_in(node: DictConfig, step: str) -> Any:
    """The key that `step` spells. A new one is a whole number if all the others are."""
    keys = node._content if isinstance(node._content, dict) else {}
    if step in keys:
        return step
    for key in keys:
        if not isinstance(key, str) and str(getattr(key, "name", key)).lower() == step.lower():
            return key
    return int(step) if keys and re.fullmatch(r"-?\d+", step) and all(type(key) is int for key in keys) else step


def _child(node: Node | None, step: str) -> Any:
    if isinstance(node, DictConfig) and isinstance(node._content, dict):
        return node._content.get(_key_in(node, step))
    if isinstance(node, ListConfig) and isinstance(node._content, list) and step.isdigit():
        items = node._content
        return items[min(int(step), len(items) - 1)] if items else None  # A further item is like the last.
    return None


def node_at(config: DictConfig, address: Address) -> Any:
    node: Any = config
    for step in address:
        node = _child(node, step)
    return node


def _held(node: Node | None) -> Any:
    if node is None or isinstance(node, Container):
        return None
    target = node._maybe_dereference_node()
    return None if target is None or target._is_missing() else target._value()


def _elements(value: Any, address: Address) -> Iterator[tuple[Address, Any]]:
    if isinstance(value, ChoiceSweep):
        for choice in value.list:
            yield from _elements(choice, address)
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _elements(item, (*address, str(step)))
    else:
        yield address, value


def _values(override: Override) -> Iterator[tuple[Address, Any]]:
    return _elements(override._value, tuple(override.key_or_group.split(".")))


def _loses_spelling(numeral: str) -> bool:
    for kind in (int, float):
        try:
            return str(kind(numeral)) != numeral
        except ValueError:
            continue
    return False


def _is_text(numeral: str, address: Address, config: DictConfig) -> bool:
    node = node_at(config, address)
    held = _held(node)
    if isinstance(node, StringNode) or (isinstance(held, str) and _NUMERAL.fullmatch(f"={held}", 1)):
        return True
    if isinstance(held, str) or ".".join(address) in _NAMES:
        return not _USUAL_NUMBER.fullmatch(numeral)
    return bool(HASH.fullmatch(numeral)) and (held is None or float(numeral) == float("inf"))


def as_typed(line: str, config: DictConfig) -> str:
    """`line` with quotes round each piece of text that would lose its spelling as a number."""
    numerals = [match for match in _NUMERAL.finditer(line) if _loses_spelling(match[0])]
    if not numerals:
        return line

    def replaced(words: dict[int, str]) -> str:
        return _NUMERAL.sub(lambda match: words.get(match.start(), match[0]), line)

    # With a word in the place of each, Hydra's own parser tells which of them are whole values, and of which keys.
    marks = {match.start(): f"_numeral_{match.start()}" for match in numerals}
    try:
        (marked,) = parse([replaced(marks)])
    except HydraException:  # They are the arguments of range() or the like.
        return line
    addresses = {value: address for address, value in _values(marked) if isinstance(value, str)}
    found = ((match, addresses.get(marks[match.start()])) for match in numerals)
    return replaced({match.start(): f"'{match[0]}'" for match, at in found if at and _is_text(match[0], at, config)})


def check_type(override: Override, config: DictConfig, typed: str) -> None:
    """Refuses text for a key that holds a number or a switch, which would fail much later or not at all."""
    key = override.key_or_group
    if override.get_key_element() != key or key.partition(".")[0] in (*RUNNER_KEYS, "hydra"):
        return
    for address, value in _values(override):
        text = value.text if isinstance(value, QuotedString) else value
        if isinstance(text, str) and "${" not in text and ".".join(address) == key:
            held = _held(node_at(config, address))
            if isinstance(held, int | float):
                kind = "true or false" if isinstance(held, bool) else "a number"
                raise RunnerError(
                    f"{key} is {kind} ({held} in the config), not {text!r}.\n  To insist: {shlex.quote(f'++{typed}')}"
                )


def apply(overrides: list[Override], config: DictConfig) -> None:
    """As Hydra does, but a step of a key may spell a number or a switch."""
    for override in overrides:
        steps, node = override.key_or_group.split("."), config
        for depth, step in enumerate(steps):
            if isinstance(node, DictConfig) and (key := _key_in(node, step)) != step:
                _apply_below(override, node, key, steps[: depth + 1])
                break
            node = _child(node, step)
            if _is_null_dict(node) and override.is_add() and (step != steps[-1] or isinstance(override._value, dict)):
                node._set_value({})
        else:
            _apply([override], config)


def _is_null_dict(node: Any) -> bool:
    """As `hydra.sweeper.params` is. OmegaConf cannot add a key to one."""
    return isinstance(node, DictConfig) and node._is_none() and is_dict_annotation(node._metadata.ref_type)


def _apply_below(override: Override, holder: DictConfig, key: Any, steps: list[str]) -> None:
    """Has Hydra change a copy of the entry that stands under the same steps, spelt as text."""
    tree: Any = {steps[-1]: holder._get_node(key)} if key in list(holder) else {}
    for step in reversed(steps[:-1]):
        tree = {step: tree}
    copy = OmegaConf.create(tree)
    OmegaConf.set_struct(copy, True)
    apply([override], copy)
    with open_dict(holder):
        if (changed := node_at(copy, tuple(steps))) is None:
            del holder[key]
        else:
            holder[key] = changed if isinstance(changed, Container) else changed._value()


def has_misread_key(stored: Any, template: Any) -> bool:
    """Whether a stored config has a key as text, from `+weights.1=9` in an earlier release, that is a number today."""
    if not isinstance(stored, dict) or not isinstance(template, dict):
        return False
    return any(
        (not isinstance(key, str) and str(key) in stored and str(key) not in template)
        or has_misread_key(stored.get(key), value)
        for key, value in template.items()
    )
