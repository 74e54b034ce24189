import gc
import os
import signal
import subprocess
import tempfile

import pytest
from project import ROOT, Project

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",  # `load_dataset` counts its uses at the hub, local files too.
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    PYTHONDONTWRITEBYTECODE="1",
    OMP_WAIT_POLICY="PASSIVE",  # Idle threads that spin would starve the tests running beside them.
)
# A shell starts a background job with Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    gc.freeze()  # Walking the libraries again and again would take a quarter of the time of a test with a `Run`.


@pytest.fixture(scope="session", autouse=True)
def private_claims():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUNNER_CLAIMS_DIR"] = folder
        yield


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture
def subject(project):
    return project.with_subject()


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The folder of an unstopped run of the subject, with these overrides."""
    made = {}

    def unstopped(*overrides):
        if overrides not in made:
            project = Project(tmp_path_factory.mktemp("reference")).with_subject()
            project.run("+exp=subject", "loader.num_workers=0", *overrides)
            made[overrides] = project.only_run()
        return made[overrides]

    return unstopped


@pytest.fixture
def clone(tmp_path):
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
