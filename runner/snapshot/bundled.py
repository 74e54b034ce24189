"""Tells an upgrade of a bundled experiment from a user's edit."""

from pathlib import Path

from runner.snapshot.sources import BUNDLED, Sources, digest

SHIPPED = {
    "experiments/char_lm.py": (
        "24d46e52b2ebe669aee6b619eb4e2b765fa4028665fdd928931779ecc272da82",
        "2d09957939586db87b0a3eeb6e25b124ca0a36a76f68e8e2ce7d27ed8fb49662",
    ),
    "experiments/foo.py": (
        "bc55ecd87c5b673e78839f555bc59b52d6b48c88964064e2ed1376fcfb5dc798",
        "ecb9aed0db5ef56f343af37cc12e5333341d48fa1b3b36d00871a5789b144b47",
    ),
    "experiments/gan.py": (
        "04717d3d202d3fdffcd8173a282c6f1c34fa41530a98979f3dee4eb184c70c5c",
        "6ae8ac2bc8b5dca0dcca2c2abedffffbf31469cc2f4bbdb2b447fcb908aa6efb",
    ),
}
"""The hash of each version of the experiments that have changed between releases, today's last.

In a clone the bundled experiments are also the project's own files, so only their contents can tell.
"""


def is_upgraded(file: Path, stored: str, sources: Sources) -> bool:
    """Whether `file`, which a run imported with the hash `stored`, differs today because the runner does."""
    today = sources.find(file)
    if today is None:
        return False
    if today == BUNDLED / file and sources.project.resolve() != BUNDLED:
        return True
    return {stored, digest(today.read_bytes())} <= set(SHIPPED.get(file.as_posix(), ()))
