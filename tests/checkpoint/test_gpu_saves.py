"""A save on a real card holds the state of its boundary, whatever training does while it is copied."""

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card")

SAVING = """
    import threading, torch

    def written():
        for thread in threading.enumerate():
            if thread.name == "runner-checkpoint":
                thread.join()

    def main(run):
        with run.device:
            weights = [torch.randn(2**24, requires_grad=True) for _ in range(6)]
            odd = {
                "channels last": torch.randn(32, 64, 16, 16).to(memory_format=torch.channels_last),
                "gaps": torch.randn(1024, 1024)[::2, 1:],
                "bytes": torch.zeros(2**20 + 3, dtype=torch.uint8),
                "half": torch.randn(2**20 + 1).bfloat16(),
                "scalar": torch.tensor(1),
                "empty": torch.zeros(0, 3),
                "average": torch.zeros(2**20),
            }
        optimizer, side = torch.optim.SGD(weights, 1.0), torch.cuda.Stream()
        run.track(weights=weights, odd=odd, optimizer=optimizer)
        checked, before = [], None
        for step in run.steps(6):
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            optimizer.step()
            optimizer.zero_grad()
            for each in odd.values():
                each += 1
            written()
            if (path := run.dir / f"checkpoints/step-{step}.pt").exists():
                saved = torch.load(path)
                for found, wanted in zip([*saved["weights"], *saved["odd"].values()], before, strict=True):
                    assert torch.equal(found, wanted.cpu()) and found.untyped_storage().nbytes() == found.nbytes
                assert saved["odd"]["channels last"].stride() == odd["channels last"].stride()
                checked.append(step)
            before = [each.detach().clone() for each in (*weights, *odd.values())]
            before[-1] += 5
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # Nothing waits for this before the save does.
                torch.cuda._sleep(10**8)
                odd["average"] += 5
        return checked
"""


def test_each_checkpoint_has_the_bits_of_its_boundary(project):
    project.experiment("x", SAVING, "checkpoint: {every_steps: 1}")
    assert "result: [1, 2, 3, 4, 5]" in project.run("+exp=x", "device=cuda").out


CAPTURING = """
    import time, torch

    def main(run):
        state = [torch.zeros(2**26, device=run.device) for _ in range(8)]
        train = run.loader("train", [torch.ones(2**16 + n) for n in range(400)], None, num_workers=1, prefetch_factor=300)
        run.track(state=state)
        for step in run.steps(4):
            graph = torch.cuda.CUDAGraph()
            train.next()
            with torch.cuda.graph(graph):  # Other threads are pinning memory, or waiting for a copy.
                state[0] += 1
                time.sleep(0.3)
            graph.replay()
        return state[0][0].item()
"""


def test_a_graph_can_be_captured_while_the_runners_threads_work(project):
    project.experiment("x", CAPTURING, "checkpoint: {every_steps: 2}")
    assert "result: 4.0" in project.run("+exp=x", "device=cuda").out
