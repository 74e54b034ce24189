"""The package as users get it: from a wheel or a git URL, in a folder outside the checkout."""

import compileall
import os
import signal
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from project import ROOT, record, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree's files."""
    listed = subprocess.run(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("needs a git checkout")
    clone = tmp_path / "clone"
    for name in listed.stdout.splitlines():
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            (clone / name).write_bytes((ROOT / name).read_bytes())
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *command], cwd=clone, check=True)
    return clone


def installed(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("runner/**/*") if path.is_file()}


def test_an_installed_runner_runs_its_own_and_a_users_experiments(project, source, tmp_path):
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("exact_runner-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"runner", "exact_runner"}
    assert {"runner/datasets/digits.txt", "runner/results/report/page.js"} <= set(names)
    for place, requirement in (("site", wheel), ("from-git", f"git+file://{source}")):
        subprocess.run([*pip, "install", *offline, "--no-compile", "-t", tmp_path / place, requirement], check=True)
    assert installed(tmp_path / "from-git") == installed(tmp_path / "site")
    compileall.compile_dir(tmp_path / "site", quiet=1)
    # -S keeps the editable install of the checkout off the path.
    command = [sys.executable, "-S", "-m", "runner"]
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    project.experiment("x", "import runner\ndef main(run):\n    return runner.__file__")
    project.run("+exp=foo", command=command, env=env)
    project.run("+exp=x", command=command, env=env)
    bundled, own = (record(folder)["result"] for folder in project.runs())
    assert "2 finished" in project.run("-m", "+exp=foo", "epochs=1", "seed=1,2", command=command, env=env).out
    longer = ["+exp=foo", "epochs=40", "directory.root=stopped"]
    process = project.start(*longer, command=command, env=env)
    wait_for(lambda: "val_acc" in process.text)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait().code == 143 and "Resuming at epoch" in project.run(*longer, command=command, env=env).out
    assert bundled >= 0.95 and own == str(tmp_path / "site/runner/__init__.py")
