import subprocess
import sys

import pytest
from project import ROOT


@pytest.mark.slow
def test_runs_stopped_at_random_moments_end_equal_to_the_reference():
    command = [sys.executable, "-m", "benchmarks.chaos", "--stops=2", "--batches=40", "--form=steps", "--seed=1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 stops" in result.stdout and " 0 differ" in result.stdout
