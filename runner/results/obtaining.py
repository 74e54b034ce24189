"""A run on this disk, with the files that a command is going to load."""

import os
import re
from pathlib import Path

from runner.mirror import copies
from runner.mirror.address import is_mirrored
from runner.mirror.fetching import complete, pull
from runner.results.search import load_run
from runner.results.stored_run import StoredRun


def obtain(path: str | os.PathLike[str], root: str | os.PathLike[str], want: copies.Want) -> StoredRun:
    """As `load_run`. A run that a URL names is fetched into `root`, or into `runs` if that is the URL."""
    run = load_run(path, root, want=None)
    if run.view is None:
        return load_run(run.dir) if complete(run.dir, want) else run
    folder = Path(os.path.expanduser("runs" if is_mirrored(root) else root), run.view.address.name)
    pull(run.view.address, folder, want, run.view.entry)
    return load_run(folder)


def localised(text: str, root: str | os.PathLike[str]) -> str:
    """The path on this disk for a URL, which may lead into a run's `checkpoints`. Any other text stays."""
    match = re.fullmatch(r"(.*?)(/checkpoints/[^/]+)?/*", text, re.DOTALL)
    if not match or not is_mirrored(match[1]):
        return text
    return f"{obtain(match[1], root, copies.records).dir}{match[2] or ''}"
