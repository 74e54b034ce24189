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
        if not run.cfg.room:  # As on a card that others have filled.
            torch.cuda.mem_get_info = lambda device: (0, 2**30)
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
            if run.cfg.early:
                weights[-1].data.neg_()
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


@pytest.mark.parametrize(
    ("keys", "saved"),
    [
        ("room=true early=true", "[1, 2, 3, 4, 5]"),
        ("room=false early=false", "[1, 2, 3, 4, 5]"),
        ("room=false early=true checkpoint.every_steps=2", "[3, 4]"),
        ("room=false early=true checkpoint.keep_every=1", "[1, 2, 3, 4, 5]"),
    ],
)
def test_each_checkpoint_has_the_bits_of_its_boundary(project, keys, saved):
    project.experiment("x", SAVING, "room: true\nearly: false\ncheckpoint: {every_steps: 1}")
    assert f"result: {saved}" in project.run("+exp=x", "device=cuda", *keys.split()).out


TIGHT = """
    import torch

    def main(run):
        state = [torch.zeros(2**26, device=run.device) for _ in range(4)]
        total = torch.cuda.get_device_properties(run.device).total_memory
        torch.cuda.set_per_process_memory_fraction(2.2 * 2**30 / total)
        run.track(state=state)
        for step in run.steps(4):
            state[0] += torch.ones(2**28, device=run.device)[0]  # This fits only if the save gives way.
            if step % 2:
                torch.cuda.empty_cache()
"""


def test_a_save_gives_back_the_memory_that_a_step_needs(project):
    project.experiment("x", TIGHT, "checkpoint: {every_steps: 1}")
    project.run("+exp=x", "device=cuda")
    assert torch.load(project.only_run() / "checkpoints/latest.pt")["state"][0].unique().tolist() == [4]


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
