"""The names of the files in a run's folder."""

import os
import re
from pathlib import Path

from runner.files import MISSING, PARTIAL, patiently

RECORD = "run.json"
ORIGIN = "origin.json"
LOCK = ".runner.lock"
LEASE = ".runner.lease-"
ARTIFACTS = ".artifacts"
LOADED = ".loaded"
KEPT = ".kept"
FINISHED = ".finished"
UID = ".uid"
UNSENT = ".unsent.json"
CODE = "code"
CONFIG = "config.yaml"
IMPORTS = "imports.jsonl"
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
DAMAGED = ".damaged"
SHARDS = ".shards"
LASTING = "kept.json"
BEST_FILE = re.compile(r"best-\d+-\d+\.pt")
STEP_FILE = re.compile(r"step-(\d+)\.pt")
OLD_CODE = re.compile(r"code-\d+")
OURS = (RECORD, ORIGIN, CONFIG, METRICS, SYSTEM, IMPORTS, CODE, LOG)


def listing(folder: Path) -> list[str]:
    try:
        return patiently(os.listdir, folder)
    except MISSING:
        return []


def is_checkpoint(name: str) -> bool:
    name = name.removesuffix(DAMAGED)
    name = name.removesuffix(SHARDS) + ".pt" if name.endswith(SHARDS) else name
    return bool(
        name in (LATEST, BEST, UNFINISHED, LASTING)
        or name.endswith(PARTIAL)
        or STEP_FILE.fullmatch(name)
        or BEST_FILE.fullmatch(name)
    )


def step_of(name: str) -> int:
    """That of a checkpoint's file or shards, by its name."""
    return int(match[0]) if (match := re.search(r"\d+", name)) else 0
