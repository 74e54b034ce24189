"""YAML as OmegaConf reads and writes it, but without its nodes."""

import re
from typing import Any

import yaml
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader

HASH = re.compile(r"(?=\w{7})(?!\d+00[eE]\d\d?$)\d+[eE]\d+")
"""As 695e0514. One short commit hash in a hundred has this form, in which nobody writes a number."""

_Loader = get_yaml_loader()
_Loader.add_constructor(
    "tag:yaml.org,2002:float",
    lambda loader, node: node.value if HASH.fullmatch(node.value) else loader.construct_yaml_float(node),
)


def compose(text: str) -> yaml.Node | None:
    return yaml.compose(text, _Loader)  # type: ignore[no-any-return]


def construct(node: yaml.Node) -> Any:
    return _Loader("").construct_document(node)


def load(text: str) -> dict[Any, Any]:
    """A mapping that the runner has stored, or has composed before."""
    node = compose(text)
    return {} if node is None else dict(construct(node))


class _Dumper(get_omega_conf_dumper()):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def dump(tree: Any) -> str:
    """What `OmegaConf.to_yaml` gives for a config of plain values."""
    return yaml.dump(tree, Dumper=_Dumper, default_flow_style=False, allow_unicode=True, sort_keys=False)
