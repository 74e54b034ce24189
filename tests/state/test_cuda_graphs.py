"""A CUDA graph reads and writes fixed addresses. Code that holds on to tensors stands in for one on the CPU."""

import contextlib

import pytest
import torch
from project import assert_same_run

from runner import Run
from runner.errors import MisuseError

CAPTURED = """
    import os, torch

    def main(run):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        fixed = [(p.data, p.grad, optimizer.state[p]["momentum_buffer"]) for p in model.parameters()]
        run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            for step in run.steps(2):
                for weight, grad, momentum in fixed:
                    if run.cfg.replays:
                        weight.sub_(momentum.mul_(0.9).add_(grad.add_(torch.randn_like(grad))))
                    else:
                        weight.sub_(0.1 * grad)  # The first gradient, as a constant.
                if not run.cfg.replays:
                    optimizer.zero_grad()
                    model(torch.randn(4)).square().sum().backward()
                if f"{epoch},{step}" == os.environ.get("STOP_AT"):
                    run.stop()
"""


@pytest.mark.parametrize("replays", [True, False], ids=["written in place", "replaced"])
def test_moments_and_gradients_are_restored_where_the_loop_would_have_them(project, replays):
    project.experiment("x", CAPTURED, f"replays: {replays}")
    project.run("+exp=x", "directory.root=unstopped")
    project.run("+exp=x", env={"STOP_AT": "1,0"}, code=75)
    project.run("+exp=x")
    assert_same_run(project.only_run(), project.only_run("unstopped"))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_microbatches_sum_gradients_that_each_backward_pass_writes_to_the_same_memory(tmp_path, count):
    data, weight, static = torch.randn(10, 3), torch.zeros(3, requires_grad=True), torch.zeros(3)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, x):
            context.x = x
            return (x @ weight).mean()

        @staticmethod
        def backward(context, grad):
            return static.copy_(context.x.mean(0)).detach(), None

    with Run(tmp_path) as run:
        run.track(weight=weight)
        for _, batch in run.enumerate(run.loader("train", data, 10, microbatches=count)):
            for _ in range(2):
                for x in batch:
                    Graphed.apply(weight, x).backward()
                    assert weight.grad.data_ptr() == static.data_ptr()
    torch.testing.assert_close(weight.grad, 2 * data.mean(0))


def test_microbatches_add_into_the_tensor_that_grad_is(tmp_path):
    data, weight, flat = torch.randn(4, 3), torch.zeros(3, requires_grad=True), torch.ones(5)
    weight.grad = flat[:3]
    with Run(tmp_path) as run:
        run.track(weight=weight, flat=flat)
        for _, batch in run.enumerate(run.loader("train", data, 4, microbatches=2)):
            for x in batch:
                (x @ weight).mean().backward()
    torch.testing.assert_close(flat[:3], 1 + data.mean(0))
    assert weight.grad.data_ptr() == flat.data_ptr()


def test_a_sparse_gradient_that_was_emptied_grows_again_after_a_resume(tmp_path):
    def train(folder, stop):
        with Run(tmp_path / folder) as run:
            model = torch.nn.Embedding(9, 3, sparse=True)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(4):
                model(torch.randint(9, (4,))).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
                if step == stop:
                    run.stop()
        return model.weight

    train("stopped", 1)
    assert torch.equal(train("stopped", None), train("unstopped", None))


@pytest.mark.parametrize("write", [torch.Tensor.copy_, torch.Tensor.add_, None], ids=["writes", "adds", "only scores"])
def test_microbatches_refuse_a_replayed_backward_that_they_cannot_see(tmp_path, write):
    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.tensor([1, torch.nan, 0])
    static = weight.grad.data
    refused = pytest.raises(MisuseError, match="no call of backward") if write else contextlib.nullcontext()
    with refused, Run(tmp_path) as run:
        run.track(weight=weight)
        for _, batch in run.enumerate(run.loader("train", torch.randn(4, 3), 4, microbatches=2)):
            for x in batch:
                write(static, x.mean(0)) if write else x @ weight
    assert write or weight.grad[0] == 1
