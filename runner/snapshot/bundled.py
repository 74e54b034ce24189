"""Tells an upgrade of a bundled experiment from a user's edit."""

from pathlib import Path

from runner.snapshot.sources import BUNDLED, Sources, digest

SHIPPED = {
    "experiments/char_lm.py": (
        "24d46e52b2ebe669aee6b619eb4e2b765fa4028665fdd928931779ecc272da82",
        "1b5c7610826b03891145e6f7d5785fe2c4f6d42990036cb3804bd5e811b338c4",
    ),
    "experiments/dqn.py": (
        "43b255d16e020fa7a7322c3ee7793b53091c1e88f4e1025a09d26a86f19c5646",
        "260a78aefc926f381380eeb97ae9e9b2d167cf20bfc11e459d1177d8c40c80e9",
    ),
    "experiments/finetune.py": (
        "89dbdb78d66bf319cd79f2ec980dff767974d8de56f4e55b14dfb93f4e187cc3",
        "b600c1de6aea120235f41196a618e371084089b8c343b6963629a1e2ceb7e08c",
    ),
    "experiments/foo.py": (
        "bc55ecd87c5b673e78839f555bc59b52d6b48c88964064e2ed1376fcfb5dc798",
        "ecb9aed0db5ef56f343af37cc12e5333341d48fa1b3b36d00871a5789b144b47",
        "cb8788c28124979abcaf72adbb976bae1a4248a2167513a22ab50798e0d31fd1",
    ),
    "experiments/gan.py": (
        "04717d3d202d3fdffcd8173a282c6f1c34fa41530a98979f3dee4eb184c70c5c",
        "6ae8ac2bc8b5dca0dcca2c2abedffffbf31469cc2f4bbdb2b447fcb908aa6efb",
        "471a26248d31b67e864f02d24625bd93787ee3733e8fefc1079ae1979d177ea7",
    ),
    "experiments/gpt.py": (
        "b5a0c8f60fa826bf0d60afa8c067e82e9ebb41fc4f06159d750bf5d971c35eec",
        "15f1ea2a783a4488ae02ac1dc0b3c7dbb277a4734b8d92a248b44c5d873a3674",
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
