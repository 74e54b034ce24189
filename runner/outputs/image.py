"""Pictures for `run.log` and `run.save`."""

import hashlib
import io
import math
import sys
from typing import Any

import numpy as np
import torch

from runner.errors import MisuseError
from runner.seeding.generators import Borrowed
from runner.tensors import to_numpy

_CHANNELS = (1, 3, 4)
_GAP, _GAP_SHADE = 1, 128


class Image:
    """A picture, as in `run.log(samples=Image(x))`.

    `x` is a tensor or an array, a PIL image or a matplotlib figure. A batch, or a list of images, becomes a grid
    of `columns`. `value_range` gives the values that are black and white. Without it, uint8 runs from 0 to 255 and
    floats from 0 to 1, and anything else is stretched from its lowest value to its highest.
    """

    def __init__(self, x: Any, *, columns: int | None = None, value_range: tuple[float, float] | None = None) -> None:
        if columns is not None and (type(columns) is not int or columns < 1):
            raise MisuseError(f"Image's columns must be a whole number of at least 1, not {columns!r}.")
        with Borrowed():  # Drawing a figure runs other people's code.
            self.pixels = _grid(_as_bytes(_batch(x), value_range), columns)
            """A uint8 array of height, width and channels."""

    def digest(self) -> str:
        """Of the pixels, which unlike the PNG's bytes do not depend on the version of zlib."""
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).hexdigest()

    def encode(self) -> bytes:
        with Borrowed(), io.BytesIO() as file:
            import PIL.Image

            pixels = self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels
            PIL.Image.fromarray(pixels).save(file, "PNG", compress_level=3)
            return file.getvalue()


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_picture(value: Any) -> bool:
    """Whether it can only be meant as an image, with no `Image` around it."""
    return _is_instance(value, "PIL.Image", "Image") or _is_instance(value, "matplotlib.figure", "Figure")


def read_png(source: Any) -> np.ndarray:
    import PIL.Image

    with PIL.Image.open(source) as picture:
        return _from_pil(picture)


def _from_pil(picture: Any) -> np.ndarray:
    if picture.mode not in ("1", "L", "RGB", "RGBA", "F") and not picture.mode.startswith("I"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    return np.atleast_3d(np.array(picture))


def _batch(x: Any) -> np.ndarray:
    """`x` by image, height, width and channel."""
    if isinstance(x, Image):
        return x.pixels[None]
    if _is_instance(x, "matplotlib.figure", "Figure"):
        with io.BytesIO() as file:
            x.savefig(file, format="png")
            return read_png(file)[None]
    if is_picture(x):
        return _from_pil(x)[None]
    if isinstance(x, list | tuple) and x:
        parts = [_batch(each) for each in x]
        if len(kinds := {f"{part.shape[1:]} {part.dtype}" for part in parts}) > 1:
            raise MisuseError(f"The images of one grid must be alike, and these are {' and '.join(sorted(kinds))}.")
        return np.concatenate(parts)
    array = to_numpy(x) if isinstance(x, torch.Tensor) else x
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "buif":
        what = f"{x.dtype} values" if isinstance(array, np.ndarray) else f"{x!r:.60}"
        raise MisuseError(f"Image takes a tensor or array of real numbers, a PIL image or a figure, not {what}.")
    if array.ndim in (3, 4) and array.size:
        # Where both would fit, a tensor has its channels first and an array has them last.
        for axis in (-3, -1) if isinstance(x, torch.Tensor) else (-1, -3):
            if array.shape[axis] in _CHANNELS:
                array = np.moveaxis(array, axis, -1)
                return array.reshape(-1, *array.shape[-3:])
    if array.ndim in (2, 3) and array.size:
        return array.reshape(-1, *array.shape[-2:], 1)
    raise MisuseError(
        f"Image cannot show the shape {array.shape}. It takes (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4\n"
        "  channels, or a batch of those. Reshape it, or pick some channels."
    )


def _as_bytes(batch: np.ndarray, value_range: Any) -> np.ndarray:
    if value_range is None and batch.dtype == np.uint8:
        return batch
    values = batch.astype(np.float64) / 2  # Halved, so that no difference overflows.
    if value_range is None:
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.5)
        if low == high or (batch.dtype.kind == "f" and low >= 0 and high <= 0.5):
            low, high = 0.0, 0.5
    else:
        try:
            low, high = (float(bound) / 2 for bound in value_range)
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise MisuseError(f"Image's value_range must be a low and a high number, as (-1, 1), not {value_range!r}.")
    return np.rint(np.nan_to_num((values.clip(low, high) - low) / (high - low)) * 255).astype(np.uint8)


def _grid(batch: np.ndarray, columns: int | None) -> np.ndarray:
    count, height, width, channels = batch.shape
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    rows, down, across = math.ceil(count / columns), height + _GAP, width + _GAP
    grid = np.full((rows * down - _GAP, columns * across - _GAP, channels), _GAP_SHADE, np.uint8)
    for index, image in enumerate(batch):
        top, left = index // columns * down, index % columns * across
        grid[top : top + height, left : left + width] = image
    return grid
