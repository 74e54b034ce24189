"""A manifest for a folder that has none."""

import os
from pathlib import Path

from runner.directory.manifest import ANY, BEGUN, HYDRAS, UNKNOWN, Entries, Listed
from runner.directory.media import media_files
from runner.directory.names import (
    CHECKPOINTS,
    LASTING,
    LOADED,
    MANIFEST,
    METRICS,
    OLD_CODE,
    ORIGIN,
    OURS,
    RECORD,
    TAGS,
    checkpoint_names,
    listing,
)
from runner.directory.seals import seal, stated_seal
from runner.files import MISSING, exists, patiently, read_json

_ARTIFACTS = ".artifacts"
"""Formats 1 and 2 listed there what `run.save` had written."""


def first_manifest(folder: Path) -> Entries:
    """Formats 1 and 2 had none, and their files are told by what those releases wrote. In any other folder it has
    been lost, and nothing counts as the runner's."""
    record = read_json(folder / RECORD) or read_json(folder / ORIGIN)
    is_earlier = not exists(folder / MANIFEST) and (record or {"format": 2}).get("format") in (1, 2)
    entries = {name: Listed(UNKNOWN) for name in checkpoint_names(folder)}
    if not is_earlier:
        return entries
    entries |= {name: Listed(BEGUN) for name in entries if stated_seal(folder / name) or os.path.islink(folder / name)}
    if record is None and not entries:  # A `Run` with no launcher keeps no record.
        return entries
    names = [f"{CHECKPOINTS}/{LASTING}", LOADED, _ARTIFACTS, *([METRICS] * (record or {}).get("takes_run", True))]
    if record is not None:
        names += [name for name in OURS if name != METRICS] + list(filter(OLD_CODE.fullmatch, listing(folder)))
    if record is not None and record.get("program"):
        hydras = (".hydra", f"{((read_json(folder / ORIGIN) or {}).get('hydra') or {}).get('job.name')}.log")
        entries |= {name: Listed(ANY, HYDRAS) for name in hydras if exists(folder / name)}
    entries |= {name: Listed(ANY) for name in names if exists(folder / name)}
    try:
        saved = patiently(Path.read_bytes, folder / _ARTIFACTS).decode(errors="replace").splitlines()
    except MISSING:
        saved = []
    inside = [name for name in saved if folder.resolve() in (folder / name).resolve().parents]
    entries |= {name: Listed(ANY) for name in (*inside, *media_files(folder)) if (folder / name).is_file()}
    if (read_json(folder / TAGS) or {}).keys() == {"tags", "note"}:
        entries[TAGS] = Listed(seal(folder / TAGS) or UNKNOWN)
    return entries
