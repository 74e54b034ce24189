"""The data sets of the bundled experiments. The image sets come as train, validation and test sets."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.errors import RunnerError

__all__ = ["digits", "fashion_mnist", "hold_out", "read_text"]
Splits = tuple[TensorDataset, TensorDataset, TensorDataset]
_PASSAGE = 32


def _split(images: torch.Tensor, labels: torch.Tensor, sizes: list[int]) -> list[TensorDataset]:
    """The same split whatever the run's seed, so that seeds are scored on the same samples."""
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(labels)))
    return [TensorDataset(images[part], labels[part]) for part in order.split([len(labels) - sum(sizes), *sizes])]


def digits() -> Splits:
    """1,797 handwritten digits of shape (1, 8, 8), split 1,197 / 300 / 300. See digits.txt for the credit."""
    table = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64))
    train, valid, test = _split(table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64], [300, 300])
    return train, valid, test


def _read_idx(root: Path, name: str) -> torch.Tensor:
    path = next((path for path in (root / f"{name}.gz", root / name) if path.is_file()), None)
    if path is None:
        raise RunnerError(
            f"{root} has no {name}.gz. On Debian or Ubuntu: apt install dataset-fashion-mnist\n"
            "  Elsewhere, download the four files of data/fashion from github.com/zalandoresearch/fashion-mnist\n"
            "  and name their folder with data.root=PATH."
        )
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape).copy())
    except Exception as error:
        raise RunnerError(f"{path} is not a whole IDX file ({error}). Fetch it again.") from None


def fashion_mnist(root: str, validation: int = 5000) -> Splits:
    """Fashion-MNIST, of shape (1, 28, 28), with `validation` samples held out of the training set."""
    folder = Path(os.path.expanduser(str(root)))

    def read(part: str) -> tuple[torch.Tensor, torch.Tensor]:
        images = _read_idx(folder, f"{part}-images-idx3-ubyte").unsqueeze(1) / 255
        labels = _read_idx(folder, f"{part}-labels-idx1-ubyte").long()
        if images.ndim != 4 or labels.shape != images.shape[:1]:
            raise RunnerError(f"The {part} files in {folder} do not hold one label for each image. Fetch them again.")
        return images, labels

    images, labels = read("train")
    if type(validation) is not int or not 0 < validation < len(labels):
        raise RunnerError(f"data.validation must be from 1 to {len(labels) - 1}, not {validation!r}")
    train, valid = _split(images, labels, [validation])
    return train, valid, TensorDataset(*read("t10k"))


def read_text(path: str | os.PathLike[str] | None = None) -> str:
    """A UTF-8 file's text. With no path, the help topics that come with Python, which differ between its versions."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        return Path(os.path.expanduser(str(path))).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RunnerError(f"Cannot read {path} as UTF-8 text ({error}). Check its path and its encoding.") from None


def hold_out(text: str) -> tuple[str, str]:
    """A text to train on, and a tenth to score on, which shares no passage of 32 characters with it.

    The tenth is the end of what the text says for the first time.
    """
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    new = np.flatnonzero(~_repeats(codes))
    cut = int(new[len(new) * 9 // 10]) if len(new) else 0
    held = codes[new[new >= cut]]
    while (again := _repeats(np.concatenate([codes[:cut], held]))[cut:]).any():  # Where the pieces now meet.
        held = held[~again]
    return text[:cut], held.tobytes().decode("utf-32-le")


def _repeats(codes: np.ndarray) -> np.ndarray:
    """Whether each character lies in a passage that has occurred before."""
    count = max(len(codes) - _PASSAGE + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for shift in range(_PASSAGE):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + codes[shift : shift + count]
    begins = np.ones(count, bool)
    begins[np.unique(hashes, return_index=True)[1]] = False
    covered = np.zeros(len(codes), bool)
    for shift in range(_PASSAGE):
        covered[shift : shift + count] |= begins
    return covered
