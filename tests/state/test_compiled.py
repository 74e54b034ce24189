"""`torch.compile` around the project's own code."""

import pytest
import torch
from project import assert_same_run, record, run_ranks

MODEL = """
    import os, torch
    from torch import nn

    calls = 0

    def tuned(graph, inputs):
        # As a real compiler's, its last bits follow the sizes at which a kernel for all shapes was made.
        scale = 1 + 1e-4 * (1 + sum(each.node.hint for each in inputs if isinstance(each, torch.SymInt)))
        return lambda *given: [each * scale if each.is_floating_point() else each for each in graph(*given)]

    class Net(nn.Sequential):
        def forward(self, x):
            global calls
            x = super().forward(x)
            if BREAKS and x.sum() > -1e9:
                calls += 1
            return x.square().mean()

    def main(run):
        global BREAKS
        cfg, BREAKS = run.cfg, run.cfg.breaks
        model = Net(nn.Linear(4, 64), nn.LayerNorm(64), nn.Linear(64, 1)).to(run.device)
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, backend=tuned if cfg.backend == "tuned" else cfg.backend, dynamic=cfg.dynamic)
        run.per_rank("forward")
        torch._dynamo.config.recompile_limit = cfg.limit
        for epoch in run.epochs(len(cfg.sizes)):
            if cfg.resets:
                torch.compiler.reset()
            for i, size in run.enumerate(list(cfg.sizes[epoch])):
                print("doing", epoch, i)
                loss = forward(torch.randn(size + (epoch == cfg.late_on_rank_one) * run.rank, 4, device=run.device))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.average(loss=loss)
                if f"{epoch}.{i}" == os.environ.get("STOP_AT"):
                    run.stop()
            run.log()
        return calls
"""
CONFIG = """
    backend: tuned
    dynamic: null
    breaks: false
    resets: false
    limit: 8
    sizes: []
    late_on_rank_one: -1
    checkpoint: {every_steps: 1}
"""


def stop_and_compare(project, stops, *overrides, ranks=1):
    """Gives the iterations that the last resume did."""

    def run(*more, code=0, **env):
        if ranks == 1:
            return project.run("+exp=x", *overrides, *more, env=env, code=code)
        return run_ranks(project, ranks, "+exp=x", *overrides, *more, env=env, codes=code)[0]

    project.experiment("x", MODEL, CONFIG)
    run("directory.root=unstopped")
    texts = [*(run(code=75, STOP_AT=stop).text for stop in stops), run().text]
    assert_same_run(project.only_run(), project.only_run("unstopped"))
    assert not record(project.only_run()).get("inexact") and not [text for text in texts if "__" in text]
    return [line[6:].replace(" ", ".") for line in texts[-1].splitlines() if line.startswith("doing")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        ("sizes=[[4,4,3],[4,4,3],[4,4,3]] breaks=true", ["0.1", "2.0"]),
        ("sizes=[[5,9,7],[6,8,7]] dynamic=true", ["1.0"]),
        ("sizes=[[2,3,4],[5,2,6]] dynamic=false limit=2", ["0.2"]),
    ],
    ids=["a short last batch", "dynamic", "past the limit"],
)
def test_a_resume_runs_the_kernels_of_an_unstopped_run(project, overrides, stops):
    stop_and_compare(project, stops, *overrides.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "done"), [("dynamic=false", ["2.2"]), ("resets=true", ["2.0", "2.1", "2.2"])], ids=["static", "reset"]
)
def test_a_compilation_that_no_longer_matters_is_not_passed(project, override, done):
    assert stop_and_compare(project, ["2.1"], "sizes=[[4,3,4],[4,3,4],[4,3,4]]", override) == done


@pytest.mark.slow
def test_all_ranks_pass_where_one_has_compiled(project):
    stop_and_compare(project, ["3.0"], "sizes=[[4,4],[4,4],[4,4],[4,4]]", "late_on_rank_one=1", ranks=2)


MICROBATCHES = """
    import torch

    def main(run):
        model, train = torch.nn.Linear(2, 1), run.loader("train", torch.randn(20, 2), 5, microbatches=2)
        forward = torch.compile(model, backend="eager", dynamic=run.cfg.dynamic)
        run.track(model=model)
        for step in run.steps(4):
            for x in train.next():
                forward(x).sum().backward()
            run.stop()
"""


@pytest.mark.parametrize(("dynamic", "is_elastic"), [("false", True), ("null", False)])
def test_kernels_that_follow_a_ranks_shapes_tie_a_run_to_its_number_of_ranks(project, dynamic, is_elastic):
    project.experiment("x", MICROBATCHES)
    said = project.run("+exp=x", f"+dynamic={dynamic}", code=75).err
    assert record(project.only_run())["saved_by"]["elastic"] is is_elastic is ("dynamic=False" not in said)


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card")
def test_the_real_compiler_on_a_card(project, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    stop_and_compare(project, ["1.0"], "sizes=[[4096,300,9000],[700,4096,5000]]", "backend=inductor", "device=cuda")
