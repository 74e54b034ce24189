"""What the package holds as users get it. test_manual.py trains with it."""

import subprocess
import sys
import zipfile

import pytest

pytestmark = pytest.mark.slow


def test_a_wheel_from_a_git_url_holds_the_runner_with_its_configs_and_nothing_else(clone, tmp_path):
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", "-q", "wheel", *offline, "-w", tmp_path, f"git+file://{clone}"], check=True
    )
    (wheel,) = tmp_path.glob("exact_runner-*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = (path for part in ("runner", "configs", "experiments") for path in (clone / part).rglob("*"))
    own = {path.relative_to(clone).as_posix().removeprefix("runner/") for path in sources if path.is_file()}
    assert names == {f"runner/{name}" for name in own}
