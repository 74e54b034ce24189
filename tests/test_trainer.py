"""The stock trainer, and the options of its four groups."""

import math
import shutil

import pytest
import torch
from project import ON_ONE_THREAD, ROOT, assert_same_run, record, rows, run_ranks, tracked
from torch import nn

from runner.datasets import digits
from runner.models import init_weights, mlp

CONFIGS = ROOT / "configs"
SMALL = ["+exp=digits", "epochs=3", "batch_size=256", "model.hidden=[16]", "device=cpu", "device.threads=1"]
"""Five batches to an epoch, the last of them short."""
OWN = """
    import os, signal, torch
    from torch.utils.data import IterableDataset, TensorDataset

    def line(form="dict"):
        x = torch.randn(96, 3)
        y = x.double() @ torch.tensor([1.0, -2.0, 3.0]).double()
        train, valid = TensorDataset(x[:64], y[:64]), TensorDataset(x[64:], y[64:])
        forms = {"dict": {"train": train, "valid": valid}, "alone": train, "records": [[{"x": 1}]]}
        return forms.get(form) or Stream(train)

    class Stream(IterableDataset):
        def __init__(self, samples):
            self.samples = samples
        def __len__(self):
            return len(self.samples)
        def __iter__(self):
            return iter(self.samples)

    def linear(input_shape):
        return torch.nn.Linear(input_shape[0], 1)

    def stopping(**kw):
        from runner.models import mlp
        model, calls = mlp((64,), **kw), []
        def count(module, inputs):
            calls.extend([1] * module.training)
            if str(len(calls)) == os.environ.get("STOP_AT") and module.training:
                os.kill(os.getpid(), signal.SIGTERM)
        model.register_forward_pre_hook(count)
        return model
"""


def train(project, root, *overrides, **options):
    project.run(*SMALL, f"directory.root={root}", *overrides, **options)
    return project.only_run(root)


def weights(folder, name="latest.pt"):
    return tracked(folder / "checkpoints" / name)["model"]


def resumes_exactly(project, *overrides, batch=7):
    """Stops a run in its `batch`th training batch, resumes it, and returns the folder of an equal, unstopped one."""
    project.write("own.py", OWN)
    overrides = ("model._target_=own.stopping", *overrides)
    assert record(train(project, "stopped", *overrides, env={"STOP_AT": batch}, code=143))["status"] == "stopped"
    assert_same_run(train(project, "stopped", *overrides), train(project, "unstopped", *overrides))
    return project.only_run("unstopped")


@pytest.fixture
def regression(project):
    project.write("own.py", OWN)
    project.write("configs/model/linear.yaml", "_target_: own.linear")
    project.write("configs/data/line.yaml", "_target_: own.line\nform: dict")
    config = """
        # @package _global_
        defaults: [/model: linear, /data: line, /optimizer: sgd]
        loss: mse_loss
        epochs: 30
        batch_size: 16
    """
    project.write("configs/exp/line.yaml", config)
    return project


def test_validation_and_the_final_test_score_the_best_checkpoint(project):
    folder = train(project, "runs", "checkpoint.monitor=val_loss", "checkpoint.mode=max")  # The first epoch is best.
    *epochs, last = rows(folder)
    assert [(row["step"], row["epoch"]) for row in epochs] == [(4, 0), (9, 1), (14, 2)]
    _, valid, test = digits()
    model = mlp((64,), [16], 10).eval()
    for name, (x, y), row, prefix in (
        ("latest.pt", valid.tensors, epochs[-1], "val"),
        ("best.pt", valid.tensors, epochs[0], "val"),
        ("best.pt", test.tensors, last, "test"),
    ):
        model.load_state_dict(weights(folder, name))
        assert row[f"{prefix}_loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item())
        assert row[f"{prefix}_acc"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())
    assert record(folder)["result"] == last["test_acc"]


def test_accumulation_equals_a_larger_batch_also_where_a_pass_ends_short(project):
    common = ["optimizer=sgd", "lr=0.5", "model.dropout=0"]
    large, small = train(project, "a", *common), train(project, "b", *common, "batch_size=64", "accumulate=4")
    torch.testing.assert_close(weights(small), weights(large))
    assert rows(small) == [pytest.approx(row, rel=1e-5) for row in rows(large)]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_clipping_bounds_the_unscaled_gradient(project, precision):
    one_update = ["epochs=1", "batch_size=2000", "optimizer=sgd", f"precision={precision}"]
    start = weights(train(project, "a", *one_update, "lr=0"))
    moved = weights(train(project, "b", *one_update, "lr=1", "clip_grad_norm=0.01"))
    assert torch.cat([(moved[key] - start[key]).flatten() for key in start]).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_mixed_precision_is_near_float32_and_resumes_exactly(project, precision):
    mixed = resumes_exactly(project, f"precision={precision}", "accumulate=2", "clip_grad_norm=1", "model.dropout=0")
    full = train(project, "full", "accumulate=2", "clip_grad_norm=1", "model.dropout=0")
    assert 0 < abs(rows(mixed)[-1]["test_loss"] - rows(full)[-1]["test_loss"]) < 0.02
    scaler = tracked(mixed / "checkpoints/latest.pt")["scaler"]
    assert scaler.get("_growth_tracker") == (9 if precision == "float16" else None)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.slow
def test_a_compiled_model_resumes_exactly_and_saves_clean_keys(project):
    code = """
        from runner.models import mlp
        import torch
        def marked(**kw):
            def mark(module, inputs, output):
                return output / 1000 if torch.compiler.is_compiling() else output
            model = mlp((64,), **kw)
            model.register_forward_hook(mark)
            return model
    """
    project.write("marked.py", code)
    command = ["compile=true", "model._target_=marked.marked", "batch_size=399", "scheduler=none"]
    whole = train(project, "whole", *command, "epochs=2")
    assert rows(whole)[0]["loss"] == pytest.approx(math.log(10), abs=1e-3)  # Only compiled outputs are that flat.
    assert list(weights(whole)) == ["1.weight", "1.bias", "4.weight", "4.bias"]
    first = train(project, "parts", *command, "epochs=1")
    project.run(f"resume={first}", "epochs=2")
    (second,) = set(project.runs("parts")) - {first}
    assert_same_run(second, whole)


def test_early_stopping_counts_its_patience_across_a_resume(project):
    folder = resumes_exactly(project, "lr=0", "epochs=20", "patience=3", batch=12)
    assert [row.get("epoch") for row in rows(folder)] == [0, 1, 2, 3, None]


def test_patience_does_not_stop_a_run_that_improves(project):
    folder = train(project, "runs", "patience=1", "checkpoint.monitor=val_loss", "checkpoint.mode=min")
    assert record(folder)["step"] == 15


SCHEDULES = {
    "none": ([], [0.01] * 3),
    "cosine": ([], [0.005 * (1 + math.cos(math.pi * step / 15)) for step in (4, 9, 14)]),
    "one_cycle": (["scheduler.pct_start=0.33333333"], [0.01, 0.005, 0.01 / 25 / 1e4]),
    "plateau": (["scheduler.patience=0", "+scheduler.threshold=0.9"], [0.01, 0.01, 0.005]),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("scheduler/*.yaml")))
@pytest.mark.slow
def test_each_scheduler_sets_the_logged_rate_and_resumes_exactly(project, name):
    overrides, expected = SCHEDULES[name]
    folder = resumes_exactly(project, f"scheduler={name}", "lr=0.01", *overrides)
    assert [row["lr"] for row in rows(folder)[:-1]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("options", [("model=mlp", "optimizer=adamw"), ("model=cnn", "optimizer=sgd", "lr=0.03")])
def test_each_model_and_optimizer_learns_the_digits(project, options):
    project.run("+exp=digits", "epochs=4", "device.threads=1", *options)
    assert record(project.only_run())["result"] > 0.9


@pytest.mark.parametrize("form", ["dict", "alone"])
def test_a_users_own_model_and_data_fit_a_line(regression, form):
    regression.run("+exp=line", f"data.form={form}")
    folder = regression.only_run()
    assert weights(folder)["weight"].flatten().tolist() == pytest.approx([1, -2, 3], abs=0.02)
    assert record(folder)["result"] == rows(folder)[-1]["final_loss"] < 1e-3
    assert ("val_loss" in rows(folder)[0]) == (form == "dict")


def test_a_stream_with_a_length_trains_once_its_shape_is_given(regression):
    regression.run("+exp=line", "data.form=stream", "+model.input_shape=[3]")
    assert record(regression.only_run())["result"] < 1e-3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+exp=line", "data.form=records"], "(input, target) pairs"),
        (["+exp=line", "data.form=stream", "model=mlp"], "+model.input_shape="),
        (["+exp=line", "checkpoint.monitor=val_acc"], "give only loss, val_loss"),
        (["+exp=digits", "model=cnn", "model.channels=[2,2,2,2]"], "Shorten model.channels"),
        (["+exp=digits", "precision=fp16"], "float16"),
        (["+exp=digits", "accumulate=0"], "at least 1"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(regression, overrides, message):
    result = regression.run(*overrides, code=2)
    assert message in result.err and "Traceback" not in result.text


def test_init_weights_is_an_option_of_the_trainer(project):
    state = weights(train(project, "runs", "init_weights=true", "lr=0", "epochs=1"))
    assert state["1.weight"].std() == pytest.approx(0.02, rel=0.1) and not state["1.bias"].any()


def test_init_weights_keeps_a_tied_padding_row_zero_and_other_layers_as_they_were():
    embedding, head, norm, conv = nn.Embedding(99, 64, 3), nn.Linear(64, 99), nn.LayerNorm(64), nn.Conv1d(2, 2, 1)
    head.weight, before = embedding.weight, conv.weight.clone()
    for parameter in norm.parameters():
        nn.init.constant_(parameter, 5)
    bare = [nn.Linear(2, 2, bias=False), nn.LayerNorm(2, elementwise_affine=False), nn.LayerNorm(2, bias=False)]
    init_weights(nn.ModuleList([embedding, head, norm, conv, *bare]), std=0.5)
    assert embedding.weight.std().item() == pytest.approx(0.5, rel=0.1)
    assert not (embedding.weight[3].any() or head.bias.any() or norm.bias.any())
    assert torch.equal(norm.weight, torch.ones(64)) and torch.equal(conv.weight, before)


@pytest.mark.slow
def test_the_stock_trainer_accumulates_and_resumes_on_three_ranks(project):
    code = """
        import os, torch
        class Stopping(torch.optim.AdamW):
            def step(self):
                super().step()
                if os.environ.get("STOP") == f"{next(iter(self.state.values()))['step']:.0f}@{os.environ['RANK']}":
                    os.kill(os.getpid(), 15)
    """
    project.write("stopping.py", code)
    command = ["+exp=digits", "epochs=3", "accumulate=3", "optimizer._target_=stopping.Stopping", *ON_ONE_THREAD[1:]]
    run_ranks(project, 3, *command, "directory.root=whole")
    run_ranks(project, 3, *command, env={"STOP": "7@1"}, codes=143)
    assert "Resuming at step 7" in run_ranks(project, 3, *command)[0].out
    assert_same_run(project.only_run(), project.only_run("whole"))
    assert record(project.only_run())["result"] > 0.5


@pytest.mark.slow
def test_ranks_stop_early_together(project):
    run_ranks(project, 2, "+exp=digits", "epochs=9", "lr=0", "patience=2", *ON_ONE_THREAD[1:])
    assert [row["epoch"] for row in rows(project.only_run()) if "epoch" in row] == [0, 1, 2]
