"""The names of the files in a run's folder."""

import os
import re
from pathlib import Path

from runner.files import MISSING, patiently

RECORD = "run.json"
ORIGIN = "origin.json"
OF_THIS_DISK = ".runner."
"""Begins the names that are about the folder, and no part of the run."""
LOCK = ".runner.lock"
LEASE = ".runner.lease-"
STOP = ".runner.stop"
TICKET = ".runner.queued"
WAITING = ".runner.waiting-"
SYNCED = ".runner.mirror"
INCOMING = ".runner.incoming"
MANIFEST = ".manifest"
LOADED = ".loaded"
KEPT = ".kept"
FINISHED = ".finished"
WITNESS = ".witness"
JOURNAL = ".trainer.json"
UID = ".uid"
UNSENT = ".unsent.json"
CODE = "code"
CONFIG = "config.yaml"
IMPORTS = "imports.jsonl"
INPUTS = ".inputs.jsonl"
LOG = "run.log"
METRICS = "metrics.jsonl"
SYSTEM = "system.jsonl"
MEDIA = "media"
TAGS = "tags.json"
REPLACED = ".replaced"
CHECKPOINTS = "checkpoints"
LATEST = "latest.pt"
BEST = "best.pt"
UNFINISHED = "unfinished.pt"
EARLIER = ".earlier-"
ASIDE = ".aside"
DAMAGED = ".damaged"
SHARDS = ".shards"
LASTING = "kept.json"
BEST_FILE = re.compile(r"best-\d+-\d+\.pt")
STEP_FILE = re.compile(r"step-(\d+)\.pt")
OLD_CODE = re.compile(r"code-\d+")
OURS = (RECORD, ORIGIN, CONFIG, METRICS, SYSTEM, IMPORTS, INPUTS, CODE, LOG)


def listing(folder: Path) -> list[str]:
    try:
        return patiently(os.listdir, folder)
    except MISSING:
        return []


def is_reserved(name: str) -> bool:
    hidden = (MANIFEST, LOADED, KEPT, FINISHED, WITNESS, JOURNAL, UID, OF_THIS_DISK, REPLACED)
    return name in (*OURS, CHECKPOINTS) or name.startswith(hidden) or bool(OLD_CODE.fullmatch(name))


def is_checkpoint(name: str) -> bool:
    """Whether the runner gives this name to a checkpoint. Anybody else may too."""
    return bool(name in (LATEST, BEST, UNFINISHED) or STEP_FILE.fullmatch(name) or BEST_FILE.fullmatch(name))


def checkpoint_of(path: str) -> str:
    """The name of the checkpoint that a path below `checkpoints/` is, or is a shard of."""
    name = path.split("/")[1]
    return name.removesuffix(SHARDS) + ".pt" if name.endswith(SHARDS) else name


def checkpoint_names(folder: Path) -> list[str]:
    """The paths in a run's folder that are named as checkpoints and their shards are."""
    found = []
    for path in (f"{CHECKPOINTS}/{name}" for name in sorted(listing(folder / CHECKPOINTS))):
        if is_checkpoint(checkpoint_of(path)):
            found += [f"{path}/{shard}" for shard in listing(folder / path)] if path.endswith(SHARDS) else [path]
    return found


def step_of(name: str) -> int:
    """That of a checkpoint's file or shards, by its name."""
    return int(match[0]) if (match := re.search(r"\d+", name)) else 0
