"""A second torch device, built from device.cpp, and projects that run on it."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@functools.cache
def library():
    """Built once for each source and torch. Test processes that ask meanwhile wait for the first."""
    compiler = shutil.which("c++")
    if compiler is None:
        pytest.skip("the toy device needs a C++ compiler")
    source, home = HERE / "device.cpp", Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {home}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"exact-runner-toy-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid(), f"{folder} is another user's. Set TMPDIR."
    built = folder / f"{key}.so"
    with open(folder / f"{key}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
            links = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
            partial = built.with_suffix(".partial")
            subprocess.run([compiler, *flags, "-isystem", home / "include", source, *links, "-o", partial], check=True)
            partial.replace(built)
    return built


def add_option(project):
    """Adds `device=toy`: `auto`, after the backend's import. It serves the quick, forked processes."""
    project.write("toy_backend.py", (HERE / "toy_backend.py").read_text())
    project.write("configs/device/toy.yaml", "_target_: toy_backend.Auto\nthreads: 1\ngpus: null")


def installed(folder):
    """The environment of a fresh process whose `import torch` loads the backend, as it does a vendor's package."""
    info = folder / "site" / "toy_backend-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntoy = toy_backend:loaded\n")
    shutil.copy(HERE / "toy_backend.py", info.parent)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(info.parent), os.environ.get("PYTHONPATH")]))}
