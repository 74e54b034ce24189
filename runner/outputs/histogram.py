"""Distributions for `run.log`."""

import hashlib
import json
from typing import Any

import numpy as np

from runner.errors import MisuseError
from runner.tensors import to_numpy

_MOST_BINS = 512  # What W&B takes.


class Histogram:
    """How the values of a tensor, an array or a list are spread, as in `run.log(weights=Histogram(w))`.

    NaN and the infinities are counted apart from the `bins`, which are of equal width.
    """

    def __init__(self, x: Any, *, bins: int = 64) -> None:
        if type(bins) is not int or not 1 <= bins <= _MOST_BINS:
            raise MisuseError(f"Histogram's bins must be a whole number from 1 to {_MOST_BINS}, not {bins!r}.")
        values = _flat(x)
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        if low == high:
            margin = max(0.5, abs(low) / 1e6)
            low, high, bins = low - margin, high + margin, 1
        # Values that are a few bits apart have fewer edges between them than were asked for.
        edges = np.unique([low, *(np.linspace(low / 2, high / 2, bins + 1)[1:-1] * 2), high])
        self.edges: list[float] = edges.tolist()
        self.counts: list[int] = np.histogram(finite, edges)[0].tolist()
        self.nonfinite = values.size - finite.size

    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()

    def encode(self) -> bytes:
        return json.dumps({"edges": self.edges, "counts": self.counts, "nonfinite": self.nonfinite}).encode() + b"\n"


def _flat(x: Any) -> np.ndarray:
    if isinstance(x, list | tuple) and x and not np.isscalar(x[0]):
        return np.concatenate([_flat(each) for each in x])
    values = np.asarray(to_numpy(x)).ravel()
    if values.dtype.kind not in "buif":
        raise MisuseError(f"Histogram takes a tensor, an array or a list of real numbers, not {x!r:.60}.")
    return values if values.dtype.kind == "f" else values.astype(np.float64)
