"""Images and histograms for the page: as many steps of each as there is room for."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from runner.directory.media import Pointer
from runner.files import retried

_MEDIA_BYTES = 5_000_000
_MOST_FRAMES = 100
_LARGE_FILE, _LONGEST_SIDE = 100_000, 800


@dataclass
class Track:
    """What one run logged under one name."""

    folder: Path
    logged: list[tuple[int, Pointer]]
    frames: dict[int, Any] = field(default_factory=dict)
    """Those that the page holds, by their place in `logged`."""


def _image(content: bytes) -> str:
    kind = "png"
    with PIL.Image.open(io.BytesIO(content), formats=["PNG"]) as picture:
        picture.load()
        if len(content) > _LARGE_FILE:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            with io.BytesIO() as file:
                picture.save(file, "WEBP", quality=85, method=1)
                kind, content = "webp", file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _histogram(content: bytes) -> dict[str, Any]:
    stored = json.loads(content)
    edges, counts = np.array(stored["edges"], float), np.array(stored["counts"], int)
    if counts.ndim != 1 or edges.shape != (len(counts) + 1,) or not np.all(np.isfinite(edges)):
        raise ValueError("it is no histogram")
    return {"edges": edges.tolist(), "counts": counts.tolist(), "nonfinite": int(stored["nonfinite"])}


def _spread_out(length: int) -> Iterator[int]:
    """The last, the first, and then ever finer steps between them."""
    yield length - 1
    stride = 1 << length.bit_length()
    while stride:
        yield from range(0, length, stride)
        stride //= 2


def fill(tracks: Sequence[Track]) -> None:
    """In turns, so that every track has its last frame before any has two. An unreadable file is left out."""
    room = _MEDIA_BYTES
    orders = [list(dict.fromkeys(_spread_out(len(track.logged))))[:_MOST_FRAMES] for track in tracks]
    for turn in range(_MOST_FRAMES):
        for track, order in zip(tracks, orders, strict=True):
            if room <= 0:
                return
            if turn < len(order):
                kind, path = track.logged[order[turn]][1]
                try:
                    content = retried((track.folder / path).read_bytes)
                    frame = _image(content) if kind == "image" else _histogram(content)
                except (OSError, ValueError, LookupError, TypeError, SyntaxError, PIL.Image.DecompressionBombError):
                    continue
                track.frames[order[turn]] = frame
                room -= len(str(frame))
