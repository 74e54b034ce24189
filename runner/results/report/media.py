"""Images and histograms for the page: as many steps of each as there is room for."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL.Image

from runner.directory.media import Pointer
from runner.results.report.run_files import read_inside

_MEDIA_BYTES = 5_000_000
_MOST_FRAMES = 100
_LARGE_FILE, _LONGEST_SIDE = 100_000, 800


@dataclass
class Track:
    """What one run logged under one name."""

    folder: Path
    logged: list[tuple[int, Pointer]]
    frames: dict[int, str] = field(default_factory=dict)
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


def _histogram(content: bytes) -> str:
    stored = json.loads(content)
    edges, counts = np.array(stored["edges"], float), np.array(stored["counts"], int)
    if counts.ndim != 1 or edges.shape != (len(counts) + 1,) or not np.all(np.isfinite(edges)):
        raise ValueError("it is no histogram")
    return json.dumps({"edges": edges.tolist(), "counts": counts.tolist(), "nonfinite": int(stored["nonfinite"])})


def _chosen(length: int) -> list[int]:
    """The last, the first, and then ever finer steps between them."""
    found, stride = {length - 1: None}, 1 << length.bit_length()
    while stride and len(found) < _MOST_FRAMES:
        found |= dict.fromkeys(range(0, length, stride))
        stride //= 2
    return list(found)[:_MOST_FRAMES]


def _frame(folder: Path, pointer: Pointer) -> str | None:
    try:
        content = read_inside(folder, pointer.path)
        return _image(content) if pointer.kind == "image" else _histogram(content)
    except (OSError, ValueError, LookupError, TypeError, SyntaxError, PIL.Image.DecompressionBombError):
        return None


Frames = dict[tuple[Path, Pointer], str]


def fill(tracks: Sequence[Track], known: Frames) -> Frames:
    """In turns, so that every track has its last frame before any has two. An unreadable file is left out.

    Gives the frames that it has used, which need not be read the next time: a file's name holds its hash.
    """
    room, used = _MEDIA_BYTES, Frames()
    orders = [_chosen(len(track.logged)) for track in tracks]
    for turn in range(_MOST_FRAMES):
        for track, order in zip(tracks, orders, strict=True):
            if room <= 0:
                return used
            if turn < len(order):
                key = track.folder, track.logged[order[turn]][1]
                if frame := known.get(key) or _frame(*key):
                    track.frames[order[turn]] = used[key] = frame
                    room -= len(frame)
    return used
