"""Ranks whose weights differ, and a resume that sums their gradients in another order."""

import pytest
from project import assert_same_run, record, run_ranks

pytestmark = pytest.mark.slow


COPIES = """
    import os, torch
    import torch.distributed as dist

    def main(run):
        way, model = run.cfg.way, torch.nn.Linear(200, 100)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        stage = torch.nn.Linear(1, 1 + run.rank)
        frozen = torch.nn.Parameter(torch.rand(1) + run.rank, requires_grad=False)
        model.codebook, average = torch.nn.Parameter(torch.zeros(3), requires_grad=False), torch.nn.Linear(200, 100)
        run.track(model=model, optimizer=optimizer, stage=stage, frozen=frozen, average=average)
        optimizer.add_param_group({"params": stage.parameters()})
        forward = run.parallel(model) if way in ("unused", "local", "late", "codebook") else model
        if way == "local":
            run.per_rank("model")
        for step in run.steps(7):
            (forward if way in ("late", "codebook") else model)(torch.randn(2, 200)).square().mean().backward()
            for parameter in (model.weight, model.bias) if way == "by hand" else ():
                dist.all_reduce(parameter.grad)
            optimizer.step(), optimizer.zero_grad()
            for parameter in model.parameters() if way == "local" and step % 3 == 0 else ():
                dist.all_reduce(parameter.data.div_(2))
            if run.rank == 0:
                average.weight.data.lerp_(model.weight.data, 0.5)
            if way == "codebook":
                model.codebook += torch.rand(3)
            if way == "late" and step == 5:
                model.weight.data.view(torch.int32)[50, 77:79] += run.rank * torch.tensor([1, -1])
            if os.environ.get("STOP") == str(step):
                run.stop()
        return model.weight.double().sum().item()
"""


@pytest.mark.parametrize(
    ("overrides", "found"),
    [
        (["way=alone"], "step 1: model.weight and 1 more"),
        (["way=unused"], "step 1: model.weight and 1 more"),
        (["way=codebook"], "step 1: model.codebook."),
        (["way=late", "checkpoint.every_steps=6"], "step 6: model.weight."),
        (["way=late", "checkpoint=none"], "step 7: model.weight."),
    ],
    ids=str,
)
def test_ranks_whose_weights_part_are_refused(project, overrides, found):
    project.experiment("x", COPIES, "way: alone")
    first, _ = run_ranks(project, 2, "+exp=x", "device=cpu", *overrides, codes=2)
    assert f"weights differ at {found}" in first.err and "Traceback" not in first.err
    assert "run.parallel(model)" in first.err and "run.per_rank('model')" in first.err
    assert not list(project.dir.glob("runs/**/step-[67].pt"))


def test_ranks_may_reduce_by_hand_or_say_that_their_weights_differ(project):
    project.experiment("x", COPIES, "way: local\ndevice: {threads: 1}")
    assert not run_ranks(project, 2, "+exp=x", "device=cpu", "way=by hand", "directory.root=hand")[0].err
    assert not run_ranks(project, 2, "+exp=x", "device=cpu", "directory.root=whole")[0].err
    run_ranks(project, 2, "+exp=x", "device=cpu", env={"STOP": 1}, codes=75)
    run_ranks(project, 2, "+exp=x", "device=cpu")
    assert_same_run(project.only_run(), project.only_run("whole"))


@pytest.mark.parametrize(
    "wrap", ["run.parallel(model, find_unused_parameters=False)", "torch.nn.parallel.DistributedDataParallel(model)"]
)
def test_a_resume_under_a_ddp_that_regroups_its_gradients_is_marked(project, wrap):
    code = f"""
        import torch
        def main(run):
            run.track(model=(model := torch.nn.Linear(2, 2)))
            forward = {wrap}
            for step in run.steps(2):
                forward(torch.randn(2, 2)).sum().backward()
                if step == 0:
                    run.stop()
    """
    project.experiment("x", code)
    run_ranks(project, 3, "+exp=x", "device=cpu", codes=75)
    assert not record(project.only_run()).get("inexact")
    assert "find_unused_parameters=True" in run_ranks(project, 3, "+exp=x", "device=cpu")[0].err
    assert "another order" in record(project.only_run())["inexact"][0]
