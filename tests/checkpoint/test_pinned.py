"""The copy that a checkpoint is written from, for tensors that say that they are on CUDA."""

import pytest
import torch

from runner import Run
from runner.checkpoint import staging

MIB = 2**20


@pytest.mark.parametrize(("free", "expected"), [(128, {True}), (127, {False}), (65, set())])
def test_pinned_memory_is_counted_as_torch_rounds_it(tmp_path, monkeypatch, free, expected):
    asked, empty_like = set(), torch.empty_like

    def allocate(tensor, pin_memory, **keywords):
        asked.add(pin_memory)
        return empty_like(tensor, **keywords)

    weight = torch.zeros(33 * MIB, dtype=torch.uint8)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.numel() == weight.numel()))
    monkeypatch.setattr(torch, "empty_like", lambda t, **kw: allocate(t, **kw) if t.is_cuda else empty_like(t, **kw))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(staging, "available_memory", lambda: free * MIB)
    with Run(tmp_path) as run:
        run.track(weight=weight)
        list(run.steps(2))
    assert asked == expected
    assert torch.equal(torch.load(tmp_path / "checkpoints" / "latest.pt")["weight"], weight)
