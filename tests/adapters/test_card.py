"""Attached trainers on a real card. Every test skips without one."""

import pytest
import torch
from attached import alone, attempt, stop_and_compare, with_script
from project import record

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card"),
    pytest.mark.parametrize("library", ["lightning", "hugging_face", "accelerate"]),
]


@pytest.mark.parametrize("mixed", ["bf16", "fp16"])
def test_mixed_precision_resumes_exactly(project, library, mixed):
    stop_and_compare(with_script(project, library), ["SIGTERM@3", "SIGKILL@8"], "card=true", f"mixed={mixed}")
    assert record(project.only_run())["hardware"]["device"].startswith("cuda")


def test_on_fixed_data_the_result_is_that_of_the_library_alone(project, library):
    attempt(with_script(project, library), "card=true", "augments=false")
    assert record(project.only_run())["result"] == alone(project, "card=true", "augments=false")
