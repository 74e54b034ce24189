import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("form", "seed"), [("nested", "0"), ("steps", "1")])
def test_runs_stopped_at_random_moments_end_equal_to_the_reference(form, seed):
    command = [sys.executable, "-m", "benchmarks.chaos", "--stops", "5", "--form", form, "--seed", seed]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "5 stops" in result.stdout and " 0 differ" in result.stdout
