"""Streams of the three kinds over local shards. Each gives the ids 0 to 79, from 8 shards of unequal size."""

import io
import itertools
import json
import random
import tarfile
from pathlib import Path

import torch

SIZES = [10, 10, 14, 6, 10, 10, 14, 6]
ROWS = sum(SIZES)


def write_shards(folder):
    import pyarrow
    import pyarrow.parquet

    ids = itertools.count()
    for shard, size in enumerate(SIZES):
        rows = [{"id": next(ids)} for _ in range(size)]
        for row in rows:  # Documents of 3 and 5 tokens in turn, which number all tokens from 0.
            row["tokens"] = list(range(4 * row["id"] - row["id"] % 2, 4 * row["id"] + 3 + row["id"] % 2))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard}.parquet", row_group_size=4)
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for row in rows:
                member, content = tarfile.TarInfo(f"{row['id']}.cls"), str(row["id"]).encode()
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return folder


def files(folder, suffix):
    return sorted(map(str, Path(folder).glob(f"*.{suffix}")))


def hugging_face(folder, suffix):
    import datasets

    builder, cache = {"jsonl": "json"}.get(suffix, suffix), str(Path(folder, "cache"))
    return datasets.load_dataset(
        builder, data_files=files(folder, suffix), split="train", streaming=True, cache_dir=cache
    )


def web(folder, **options):
    import webdataset

    return webdataset.WebDataset(files(folder, "tar"), **{"shardshuffle": False} | options).decode().map(_from_tar)


def _from_tar(sample):
    return {"id": sample["cls"], "noise": random.random()}


def _noisy(row):
    return {"id": row["id"], "noise": random.random()}


def _packed(documents):
    tokens = [token for document in documents["tokens"] for token in document]
    blocks = [tokens[start : start + 4] for start in range(0, len(tokens), 4)]
    return {"id": [block[0] // 4 for block in blocks], "block": blocks}


class Lines(torch.utils.data.IterableDataset):
    """Splits its files among workers, in an order that `set_epoch` changes."""

    def __init__(self, paths):
        self.paths, self.epoch = paths, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def own_paths(self):
        info, paths = torch.utils.data.get_worker_info(), random.Random(self.epoch).sample(self.paths, len(self.paths))
        return paths[info.id :: info.num_workers] if info else paths

    def __iter__(self):
        for path in self.own_paths():
            for line in Path(path).read_text().splitlines():
                yield _noisy(json.loads(line))


def every_kind(folder):
    """Each stream by name, with the arguments of its loader."""
    import webdataset

    def noisy(suffix):
        return hugging_face(folder, suffix).map(_noisy, remove_columns="tokens")

    packed = hugging_face(folder, "parquet").map(_packed, batched=True, batch_size=6, remove_columns=["id", "tokens"])
    shuffled = {"shuffle": True, "buffer": 5}
    return {
        "shuffled": (noisy("parquet").shuffle(seed=1, buffer_size=6), {}),
        "mapped": (noisy("jsonl"), shuffled),
        "packed": (packed.with_format("torch"), shuffled),
        "web": (web(folder, shardshuffle=8, nodesplitter=webdataset.split_by_node).shuffle(6), {}),
        "own": (Lines(files(folder, "jsonl")), shuffled),
    }
