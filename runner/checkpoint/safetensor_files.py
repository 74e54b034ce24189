"""Weights in safetensors: one file, shards with or without an index, or a file for each module."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from runner.directory.names import listing
from runner.errors import RunnerError
from runner.files import patiently, read_json
from runner.spelling import KEY

_SUFFIX = ".safetensors"
_INDEX = re.compile(r"(.*)\.safetensors\.index(.*)\.json")
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")


def _names(folder: Path) -> list[str]:
    return sorted(name for name in listing(folder) if not name.startswith("."))


def holds_safetensors(path: Path) -> bool:
    names = _names(path) if path.is_dir() else [path.name]
    return any(name.endswith(_SUFFIX) or _INDEX.fullmatch(name) for name in names)


def pickled_weights(path: Path) -> list[Path]:
    """The files of a Hugging Face folder from before safetensors."""
    if (path / "pytorch_model.bin.index.json").is_file():
        return _listed(path / "pytorch_model.bin.index.json")
    return [path / name for name in ("pytorch_model.bin", "adapter_model.bin") if (path / name).is_file()]


def files_of(folder: Path) -> list[Path]:
    """Those that hold a folder's weights."""
    return [file for files in _sets(folder).values() for file in files] or pickled_weights(folder)


def base_of_adapter(path: Path) -> Path | None:
    """The model that a folder with nothing but a peft adapter names as its base: a folder, or a name on the Hub."""
    named = (read_json(path / "adapter_config.json") or {}).get("base_model_name_or_path")
    return Path(str(named)) if named and all(file.name.startswith("adapter_") for file in files_of(path)) else None


def _listed(index: Path) -> list[Path]:
    files = (read_json(index) or {}).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise RunnerError(f"init_from: {index} is damaged: it has no weight_map.\n  Export or download it again.")
    return [index.parent / name for name in sorted(set(files.values()))]


def _sets(path: Path) -> dict[str, list[Path]]:
    """The files of each set of weights, by its name."""
    folder, names = (path, _names(path)) if path.is_dir() else (path.parent, [path.name])
    indexed = {"".join(match.groups()): _listed(folder / match[0]) for match in map(_INDEX.fullmatch, names) if match}
    listed = {file.name for files in indexed.values() for file in files}
    sets: dict[str, set[Path]] = defaultdict(set)
    for name in (name for name in names if name.endswith(_SUFFIX) and name not in listed):
        if path.is_dir() and (match := _SHARD.fullmatch(name.removesuffix(_SUFFIX))):
            stem, number, count, rest = match.groups()
            first = 0 if f"{stem}-{0:0{len(number)}}-of-{count}{rest}{_SUFFIX}" in names else 1
            shards = (f"{stem}-{n:0{len(number)}}-of-{count}{rest}{_SUFFIX}" for n in range(first, first + int(count)))
            sets[stem + rest].update(folder / shard for shard in shards)
        else:
            sets[name.removesuffix(_SUFFIX)].add(folder / name)
    return {name: sorted(files) for name, files in sets.items()} | indexed


def _load(file: Path) -> dict[str, Any]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise RunnerError(
            f"init_from: reading {file} needs the safetensors library.\n  pip install safetensors"
        ) from None
    try:
        return dict(patiently(load_file, file))
    except (SafetensorError, OSError) as error:
        problem = f"is damaged ({error})" if file.exists() else "is missing"
        raise RunnerError(f"init_from: {file} {problem}.\n  Export or download the weights again.") from None


def read(path: Path) -> dict[str, Any]:
    """State dicts by their files' names. Where no key is in two of them, together they are also `model`."""
    if path.is_file() and (shard := _SHARD.fullmatch(path.stem)) and int(shard[3]) > 1:
        raise RunnerError(
            f"init_from: {path} is one of {int(shard[3])} shards.\n  Name them all: {KEY}init_from={path.parent}"
        )
    sets = {
        name: {key: value for file in files for key, value in _load(file).items()}
        for name, files in _sets(path).items()
    }
    merged = {key: value for weights in sets.values() for key, value in weights.items()}
    if len(merged) != sum(map(len, sets.values())):
        return sets
    return {"model": merged} | sets | ({"model": merged} if "adapter_model" in sets else {})
