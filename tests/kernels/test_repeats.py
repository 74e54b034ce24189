"""torch's deterministic mode lets some kernels through that are not. Only a card can show which."""

from pathlib import Path

import pytest
import torch
from project import record

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card")


def test_each_operation_gives_the_same_bits_or_raises(project):
    project.experiment("x", Path(__file__).with_name("operations.py").read_text(), "times: 8")
    project.run("+exp=x", "device=cuda")
    found = record(project.only_run())["result"]
    assert not found["differ"] + found["fail"], found
