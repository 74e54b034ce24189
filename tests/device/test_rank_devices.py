"""What several ranks do about cards, shown on the CPU with CUDA's and NCCL's answers put in."""

import pytest
from project import assert_same_run, record, run_ranks

# The cards are claimed for real. The later a rank, the sooner it chooses, and the run then computes on the CPU.
DEALT = """
    import contextlib, os, time, types, torch
    from runner.device import Cuda

    class Cards(Cuda):
        @contextlib.contextmanager
        def acquire(self, local_rank=None):
            torch.backends.cuda.is_built = torch.cuda.is_available = lambda: True
            torch.cuda.init, torch.cuda.device_count, torch.cuda.set_device = lambda: None, lambda: 5, lambda _: None
            torch.cuda.get_device_properties = lambda i: types.SimpleNamespace(uuid=i, name="card", total_memory=1)
            time.sleep(0.2 * (2 - local_rank))
            with super().acquire(local_rank) as (device, reason):
                torch.backends.cuda.is_built = torch.cuda.is_available = lambda: False
                print("card", device.index)
                yield torch.device("cpu", device.index), reason
"""
STOPPING = """
    import os, torch

    def main(run):
        run.track(total=torch.zeros(1))
        for step in run.steps(9):
            run.stop()
"""


@pytest.mark.slow
def test_ranks_hold_their_cards_in_order_and_a_resume_takes_the_same_ones(project, tmp_path):
    project.experiment("x", STOPPING)
    project.write("dealt.py", DEALT)
    project.write("configs/device/cards.yaml", "_target_: dealt.Cards\nthreads: 1\ngpus: null")

    def cards(*keys):
        env = {"RUNNER_CLAIMS_DIR": tmp_path / "claims"}
        done = run_ranks(project, 3, "+exp=x", "device=cards", *keys, env=env, codes=75)
        return [int(each.out.partition("card ")[2][0]) for each in done]

    assert cards("device.gpus=[1,3,4]") == cards() == [1, 3, 4]
    assert record(project.only_run())["hardware"]["layout"] == [[0, 1], [0, 3], [0, 4]]
    assert not record(project.only_run()).get("inexact")
    assert cards("device.gpus=[0,1,2]") == [0, 1, 2]
    assert "layout" in record(project.only_run())["inexact"][0]


UNUSABLE = """
    import sys, torch, torch.distributed as dist
    from runner.cli import main

    dist.is_nccl_available, torch.cuda.device_count = lambda: True, lambda: 2  # As NVML counts, under an old driver.
    main(sys.argv[1:])
"""
GROUP = """
    import torch, torch.distributed as dist

    def main(run):
        return [dist.get_backend(), dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.days]
"""


def test_ranks_whose_cards_cannot_be_used_take_gloo_and_wait_long_for_each_other(project):
    project.experiment("x", GROUP)
    project.write("start.py", UNUSABLE)
    project.script = "start.py"
    run_ranks(project, 2, "+exp=x")
    assert record(project.only_run())["result"] == ["gloo", 7]


OWN_GROUP = """
    import os, torch, torch.distributed as dist, runner

    def for_cards_alone(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    @runner.main(version_base=None)
    def main(cfg, run):
        dist.Backend.register_backend("cards", for_cards_alone, devices=["cuda"])
        dist.init_process_group("cuda:cards")
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(model.parameters())
        train = run.loader("train", torch.randn(24, 3), 8, True, microbatches=2)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(4):
            for x in train.next():
                model(x)[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(step_number=step)
            if str(step) == os.environ.get("STOP_AT"):
                run.stop()
    main()
"""


@pytest.mark.slow
def test_microbatches_resume_beside_a_group_that_takes_no_cpu_tensors(project):
    project.write("train.py", OWN_GROUP)
    project.script = "train.py"
    run_ranks(project, 2, "runner.directory.root=unstopped")
    run_ranks(project, 2, env={"STOP_AT": 1}, codes=75)
    run_ranks(project, 2)
    assert_same_run(project.only_run(), project.only_run("unstopped"))
