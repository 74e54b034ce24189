"""The first step at which the metrics of two runs differ, and the first at which their weights do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runner.directory.names import SHARDS, STEP_FILE
from runner.results.stored_run import StoredRun
from runner.results.tables import fingerprint


class Parting(NamedTuple):
    step: int | None
    """None if they agree wherever they can be compared."""
    names: list[str]
    """What differs there."""
    same_at: int | None
    """The last step before it at which they agree."""


def _first(differences: Iterator[tuple[int, list[str]]]) -> Parting:
    same_at = None
    for step, names in differences:
        if names:
            return Parting(step, names, same_at)
        same_at = step
    return Parting(None, [], same_at)


def _logged(run: StoredRun) -> dict[int, dict[str, list[str]]]:
    found: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in (row for row in run.metrics if isinstance(row.get("step"), int)):
        for name in row.keys() - {"step", "time"}:
            found[row["step"]][name].append(fingerprint(row[name]))
    return found


def metrics_parting(first: StoredRun, second: StoredRun) -> Parting:
    """Among the values that both have logged at the same step."""
    a, b = _logged(first), _logged(second)
    return _first(
        (step, [name for name in names if any(map(str.__ne__, a[step][name], b[step][name]))])
        for step in sorted(a.keys() & b.keys())
        if (names := sorted(a[step].keys() & b[step].keys()))
    )


def _steps(run: StoredRun) -> dict[int, Path]:
    whole = (path for path in run.checkpoints.values() if not path.with_suffix(SHARDS).exists())
    return {int(match[1]): path for path in whole if (match := STEP_FILE.fullmatch(path.name))}


def _tensors(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(tree, "untyped_storage"):
        yield name, tree
    elif isinstance(tree, Mapping) and "param_groups" not in tree:  # An optimizer has no weights of its own.
        for key, value in tree.items():
            yield from _tensors(value, f"{name}.{key}")


def _weights(path: Path) -> dict[str, Any]:
    """Empty for a file that cannot be read: it is damaged, or another storage's, or a live run has just pruned it."""
    try:
        with open(path, "rb") as file:
            if file.read(2) != b"PK":
                return {}
        import torch

        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        states = {name: state for name, state in saved.items() if name != "_runner" and isinstance(state, Mapping)}
    except Exception:
        return {}
    return {key: tensor for name, state in states.items() for key, tensor in _tensors(state, name)}


def _has_same_bits(first: Any, second: Any) -> bool:
    from runner.tensors import as_bytes

    a, b = (as_bytes(each.dequantize() if each.is_quantized else each.to_dense()) for each in (first, second))
    return (first.shape, first.dtype) == (second.shape, second.dtype) and a.equal(b)


def weights_parting(first: StoredRun, second: StoredRun) -> Parting:
    """Among the steps of which both still have a checkpoint."""

    def differences() -> Iterator[tuple[int, list[str]]]:
        ours, theirs = _steps(first), _steps(second)
        for step in sorted(ours.keys() & theirs.keys()):
            a, b = _weights(ours[step]), _weights(theirs[step])
            if a and b:
                yield step, [key for key in a | b if key not in a or key not in b or not _has_same_bits(a[key], b[key])]

    return _first(differences())
