"""What the check has found, in words, with the line that mends it."""

import functools
import re
import reprlib
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from runner.loader.cursor import Loader
from runner.observers.check.snapshot import Leaf, Route, Slot, Snapshot
from runner.seeding.generators import GENERATORS, get_state
from runner.state import foreign, kinds
from runner.state.marks import fingerprint
from runner.state.survey import is_opaque

_CLOCK = re.compile(
    r"(^|[^a-z])(time[sr]?|runtime|clock|seconds?|secs?|ms|minutes|elapsed|duration|latency|eta|speed|throughput"
    r"|per_s|[sf]ps|mem|memory|dt|mfu)($|[^a-z])",
    re.IGNORECASE,
)
UNSET = "not set"
_CODE = (type, types.FunctionType, types.MethodType, functools.partial, Loader)


class Finding(NamedTuple):
    path: str
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.problem}.\n    fix: {self.fix}"


class Watched(NamedTuple):
    """A leaf that no checkpoint holds, as it was at a save."""

    route: Route
    mark: int
    shown: str
    finding: Finding
    matters: bool
    """Whether the source shows that it is read again."""


def is_clock_name(name: str) -> bool:
    return bool(_CLOCK.search(name))


def is_ignored(path: str, names: Iterable[str]) -> bool:
    """`self.cache` also stands for the `cache` of a tracked object, whatever name that is tracked under."""
    inner = "self" + re.sub(r"^[^.\[]*", "", path)
    return any(
        each == name or each.startswith((f"{name}.", f"{name}["))
        for name in names
        for each in (path, inner)[: 1 + (name != "self")]
    )


def _show(value: Any, depth: int = 2) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        flat = value.detach().to_dense().reshape(-1)[:4] if isinstance(value, torch.Tensor) else value.flat[:4]
        first = ", ".join(f"{item:.7g}" if isinstance(item, float) else str(item) for item in flat[:3].tolist())
        return f"{type(value).__name__.lower()}([{first}{', ...' * (len(flat) > 3)}])"
    if isinstance(value, nn.Module):
        return f"{type(value).__name__} with weights {_show(next(value.parameters(), None))}"
    if isinstance(value, GENERATORS):
        return f"{type(value).__name__} at state {fingerprint(get_state(value)):08x}"
    if isinstance(value, list | tuple | deque | dict) and value and depth:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        return f"{type(value).__name__} of {len(value)}, starting {_show(first, depth - 1)}"
    fields = getattr(value, "__dict__", {})
    if fields and depth:
        numbers = {k: v for k, v in fields.items() if isinstance(v, int | float | torch.Tensor | dict | list)}
        shown = [f"{key}={_show(item, depth - 1)}" for key, item in numbers.items() if not key.startswith("_")]
        return f"{type(value).__name__}({', '.join(shown[:4])})"
    return reprlib.repr(value)


def show(value: Any) -> str:
    try:
        return _show(value)[:200]
    except Exception:
        return type(value).__name__


def _chain(leaf: Leaf) -> list[Leaf]:
    return [*_chain(leaf.above), leaf] if leaf.above else [leaf]


def _track(leaf: Leaf) -> str:
    name = re.findall(r"[A-Za-z_]\w*", leaf.path)[-1]
    name = type(leaf.value).__name__.lower() if name == "self" else name
    path = re.sub(r"^loader '(\w+)'", r"the \1 loader", leaf.path)
    return f"run.track({name}={name if path != leaf.path or '<' in path else path})"


def describe(slot: Slot, leaf: Leaf, first: Any, snapshot: Snapshot) -> Finding:
    """For a leaf that has changed since it held `first`."""
    chain, path, value = _chain(leaf), leaf.path, leaf.value
    holders = chain if not slot[1] else chain[:-1]
    name = re.findall(r"[A-Za-z_]\w*", path)[-1]
    if owner := next(
        (
            each
            for each in holders
            if id(each.value) in snapshot.saved.ids
            and kinds.has_state(each.value)
            and each is not leaf
            and not isinstance(each.value, nn.Module)
        ),
        None,
    ):
        attribute = leaf.route[len(owner.route)].lstrip(".")
        problem = f"{path} is not restored: the state_dict of {type(owner.value).__name__} is incomplete"
        return Finding(path, problem, f"add {attribute} to its state_dict() and load_state_dict()")
    problem = f"{path} ({leaf.place}) changes in the loop and is not tracked"
    # The outermost object below any function or class, since that also covers this leaf's neighbours.
    start = max((n + 1 for n, each in enumerate(holders) if isinstance(each.value, _CODE)), default=0)
    trackable = next(
        (each for each in holders[start:] if not is_opaque(each.value) or foreign.is_known(each.value)), None
    )
    if slot[1] and isinstance(value, _CODE):
        fix = f"choose it in every iteration, as in `{path} = first if epoch < 5 else second`"
    elif not slot[1] and is_opaque(value) and not foreign.is_known(value):
        fix = f"no checkpoint can hold a {type(value).__name__}. Use the loop's counter, loader.next() or plain data"
    elif slot[1] and holders and kinds.is_inert(holders[-1].value) and trackable is None:
        fix = "use the loop's counter, or run.step"
    elif trackable is not None and not (slot[1] and isinstance(value, torch.optim.Optimizer)):
        fix = f"above the loop, {_track(trackable)}"
    elif kinds.has_state(value) and not isinstance(value, GENERATORS):
        problem = f"{path} ({leaf.place}) is given a new {type(value).__name__} in the loop, which is not tracked"
        fix = "make it between two loops, or outside the innermost one, and give it to run.track there"
    else:
        start_value = repr(first) if type(first) in kinds.SCALARS and type(value) in kinds.SCALARS else "..."
        fix = f"above the loop, s = run.state({name}={start_value}), and use s.{name}"
    return Finding(path, problem, fix)
