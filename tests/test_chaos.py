import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("form", ["nested", "steps"])
def test_runs_stopped_at_random_moments_end_equal_to_the_reference(form):
    command = [sys.executable, "-m", "benchmarks.chaos", "--stops", "8", "--form", form]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "8 stops" in result.stdout and " 0 differ" in result.stdout
