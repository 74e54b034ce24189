"""What only a real card can show, besides `make test-gpu`. Every test skips without one."""

import json

import pytest
import torch
from project import assert_same_run, record, rows, wait_for

# Unlike is_available(), this does not start CUDA in the tests' own process.
pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card")

RECURRENT = """
    import os, signal, torch

    def main(run):
        lstm = torch.nn.LSTM(8, 32, num_layers=2, dropout=0.5).to(run.device)
        optimizer = torch.optim.AdamW(lstm.parameters())
        run.track(lstm=lstm, optimizer=optimizer)
        assert torch.backends.cudnn.is_acceptable(lstm.weight_ih_l0)
        for step in run.steps(10):
            loss = lstm(torch.randn(12, 4, 8, device=run.device))[0].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if str(step) == os.environ.get("STOP_AT"):
                os.kill(os.getpid(), signal.SIGTERM)
"""
WHICH_CARD = """
    import pathlib, time, torch

    def main(run):
        torch.zeros(1, device=run.device)
        pathlib.Path(f"held-{run.cfg.seed}").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
        return f"GPU-{torch.cuda.get_device_properties(run.device).uuid}"
"""


def uuids(project):
    found = [card["uuid"] for card in json.loads(project.run("gpus", "--json", fresh=True).out)]
    if not all(uuid.startswith("GPU-") for uuid in found):
        pytest.skip("needs whole cards, not MIG slices")
    return found


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_stock_trainer_resumes_exactly_at_each_precision(project, precision):
    command = ["+exp=digits", "model=cnn", f"precision={precision}", "batch_size=64", "accumulate=2"]
    assert "Exact: " in project.run("verify", *command, "clip_grad_norm=1", "device=cuda", fresh=True).out


def test_cudnn_lstm_dropout_resumes_exactly(project):
    project.experiment("x", RECURRENT)
    project.run("+exp=x", "device=cuda", "directory.root=unstopped", fresh=True)
    project.run("+exp=x", "device=cuda", env={"STOP_AT": 4}, code=143, fresh=True)
    assert "Resuming at step 5" in project.run("+exp=x", "device=cuda", fresh=True).out
    assert len(rows(project.only_run())) == 10
    assert_same_run(project.only_run(), project.only_run("unstopped"))


def test_the_card_that_is_asked_for_is_the_card_that_is_used(project):
    project.experiment("x", WHICH_CARD)
    project.write("go", "")
    cards = uuids(project)
    project.run("+exp=x", f"device.gpus={cards[-1]}", "directory.root=named", fresh=True)
    project.run("+exp=x", "device.gpus=0", env={"CUDA_VISIBLE_DEVICES": ",".join(reversed(cards))}, fresh=True)
    assert record(project.only_run("named"))["result"] == record(project.only_run())["result"] == cards[-1]
    project.run("+exp=x", "seed=1", f"device.gpus={len(cards)}", code=2, fresh=True)


def test_runs_that_start_together_take_a_card_each(project):
    project.experiment("x", WHICH_CARD)
    cards = uuids(project)
    started = [project.start("+exp=x", f"seed={seed}", fresh=True) for seed in range(len(cards))]
    wait_for(lambda: len(list(project.dir.glob("held-*"))) == len(cards))
    listed = json.loads(project.run("gpus", "--json", fresh=True).out)
    assert [len(card["claims"]) for card in listed] == [1] * len(cards)
    project.write("go", "")
    assert [process.wait().code for process in started] == [0] * len(cards)
    assert sorted(record(folder)["result"] for folder in project.runs()) == sorted(cards)


two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")


@two_cards
@pytest.mark.parametrize("command", [["+exp=gpt", "eval_every=2"], ["+exp=digits", "model=cnn", "+fsdp=true"]])
def test_two_cards_resume_exactly_over_nccl(project, command):
    assert "Exact: " in project.run("verify", *command, "device=cuda", "--ranks=2", "--steps=4", fresh=True).out


@two_cards
def test_a_script_that_leaves_its_claimed_card_is_told(project):
    project.write(
        "train.py",
        """
        import time, torch, runner
        @runner.main(version_base=None)
        def main(cfg):
            kept = torch.ones(1, device="cuda:0")
            time.sleep(6)
        main()
        """,
    )
    project.script = "train.py"
    assert "computes on cuda:0" in project.run("runner.device.gpus=1", fresh=True).err


def test_frozen_weights_on_a_card_are_left_out_and_the_resume_is_exact(project):
    project.experiment("x", RECURRENT)
    project.edit(
        "experiments/x.py",
        "optimizer = ",
        "base = torch.nn.Linear(8, 8).requires_grad_(False).cuda()\n    optimizer = ",
    )
    project.edit("experiments/x.py", "lstm=lstm,", "lstm=lstm, base=base,")
    assert "Exact: " in project.run("verify", "+exp=x", "device=cuda", "checkpoint.frozen=skip", fresh=True).out
