import enum
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore


class Kind(enum.Enum):
    SGD = 1
    Adam = 2


@dataclass
class Optimizer:
    lr: float = 0.1
    kind: Kind = Kind.SGD


@dataclass
class Schema:
    name: str = ""
    seed: int | None = 0
    epochs: int = 1
    checkpoint: bool = False
    resume: str = ""
    optimizer: Optimizer = field(default_factory=Optimizer)
    width: int = 1
    title: str = ""
    owner: str = ""
    tags: list[str] = field(default_factory=list)
    later: int = "???"
    paths: Any = None
    model: Any = None
    logger: Any = None
    device: Any = None


ConfigStore.instance().store("schema", Schema)
