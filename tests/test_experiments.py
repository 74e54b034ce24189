"""The bundled experiments."""

import gzip
import json
import os
import signal
import struct

import pytest
import torch
from project import assert_same, assert_same_run, record, rows, tracked, wait_for

from experiments.char_lm import windows
from runner import load_run
from runner.datasets import digits, fashion_mnist, hold_out, read_text

ONE_THREAD = ["device=cpu", "device.threads=1"]
SMALL_LM = ["+exp=char_lm", "width=16", "length=8", "batch_size=4", "text=text.txt", *ONE_THREAD]


def write_idx(path, values):
    content = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.numpy().tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def files(project):
    """A project with a text, and with the digits as IDX files: the training part gzipped, the test part not."""
    project.write("text.txt", "".join(f"{number} squared is {number**2}.\n" for number in range(150)))
    (project.dir / "idx").mkdir()
    train, _, test = digits()
    for part, suffix, (images, labels) in (("train", ".gz", train.tensors), ("t10k", "", test.tensors)):
        write_idx(project.dir / f"idx/{part}-images-idx3-ubyte{suffix}", (images[:, 0] * 255).byte())
        write_idx(project.dir / f"idx/{part}-labels-idx1-ubyte{suffix}", labels.byte())
    return project


@pytest.mark.parametrize(
    "command",
    [
        ["+exp=foo"],
        ["+exp=digits", "batch_size=256"],
        ["+exp=fashion_mnist", "model=cnn", "data.root=idx", "data.validation=200"],
        ["+exp=char_lm", "width=16", "length=16", "batch_size=16", "eval_every=5", "text=text.txt"],
        ["+exp=gan", "sample_every=5"],
        ["+exp=gpt", "eval_every=2", "width=16", "--steps=2"],
        ["+exp=dqn", "batch_size=4", "target_every=5", "eval_every=5", "episodes=1"],
    ],
    ids=lambda command: command[0][5:],
)
@pytest.mark.slow
def test_verify_passes_each_offline_experiment(files, command):
    assert "Exact: " in files.run("verify", *command, *ONE_THREAD).out


def test_fashion_mnist_learns_from_idx_files_and_returns_the_test_accuracy(files):
    train, valid, test = fashion_mnist(files.dir / "idx", validation=200)
    assert (len(train), len(valid)) == (997, 200)
    assert len(torch.cat([train.tensors[0], valid.tensors[0]]).unique(dim=0)) == 1197
    torch.testing.assert_close(test.tensors, digits()[2].tensors, atol=1 / 255, rtol=0)
    files.run("+exp=fashion_mnist", "data.root=idx", "data.validation=200", "batch_size=32", *ONE_THREAD)
    assert record(files.only_run())["result"] == rows(files.only_run())[-1]["test_acc"] > 0.9


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["+exp=fashion_mnist", "data.root=nowhere"], "apt install dataset-fashion-mnist"),
        (["+exp=fashion_mnist", "data.root=idx"], "data.validation must be from 1 to 1196"),
        (["+exp=fashion_mnist", "data.root=idx", "data.validation=9"], "is not a whole IDX file"),
        (["+exp=char_lm", "text=nowhere.txt"], "Cannot read nowhere.txt"),
        (["+exp=char_lm", "text=text.txt"], "The text is too short"),
        (["+exp=finetune", "text=text.txt"], "1 paragraphs"),
    ],
)
def test_missing_or_unfit_data_gets_a_message(files, command, message):
    cut = files.dir / "idx/t10k-images-idx3-ubyte"
    cut.write_bytes(cut.read_bytes()[:-1])
    result = files.run(*command, code=2)
    assert message in result.err and "Traceback" not in result.text


def test_each_window_goes_on_where_the_last_of_its_lane_ended():
    x, y = windows(torch.arange(100), lanes=3, length=4).tensors
    assert len(x) == 24 and torch.equal(y, x + 1) and torch.equal(x[3:, 0], y[:-3, -1])


SQUARES = "".join(f"{number} squared is {number**2}.\n" for number in range(150))


@pytest.mark.parametrize("text", [None, SQUARES * 3], ids=["Python's help", "a text that repeats itself"])
def test_no_held_out_passage_stands_in_the_training_text(text):
    train, held = hold_out(text or read_text())
    passages = {held[start : start + 32] for start in range(len(held) - 31)}
    assert not any(train[start : start + 32] in passages for start in range(len(train)))
    assert len(train) / 20 < len(held) < len(train) / 8


def test_a_text_without_repeats_holds_out_its_last_tenth():
    assert hold_out(SQUARES) == (SQUARES[: len(SQUARES) * 9 // 10], SQUARES[len(SQUARES) * 9 // 10 :])


@pytest.mark.slow
def test_char_lm_carries_its_hidden_state_across_a_kill(files):
    files.write("text.txt", "".join(f"{n} squared is {n**2}.\n" for n in range(1000)))  # One pass outlasts the run.
    command = [*SMALL_LM, "steps=600", "eval_every=50"]
    files.run(*command, "directory.root=unstopped")
    process = files.start(*command, "checkpoint.every_steps=7")
    wait_for(lambda: list(files.dir.glob("runs/*/*/checkpoints/latest.pt")))
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait().code == -signal.SIGKILL
    killed, unstopped = files.only_run(), files.only_run("unstopped")
    assert "Resuming at step" in files.run(*command).out
    assert_same_run(killed, unstopped)
    first, second = (json.loads((folder / "sample.json").read_text()) for folder in (killed, unstopped))
    assert first == second and len(first) == 400
    assert record(killed)["result"] < rows(killed)[0]["val_bpc"] - 0.5


@pytest.mark.slow
def test_dqn_resumes_with_its_environment_and_a_long_buffer(project):
    command = ["+exp=dqn", "steps=4400", "batch_size=4350", "width=8", "eval_every=1100", "episodes=1", *ONE_THREAD]
    project.run(*command, "directory.root=unstopped")
    process = project.start(*command, "checkpoint.every_steps=4300")
    wait_for(lambda: list(project.dir.glob("runs/*/*/checkpoints/latest.pt")))
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait().code == -signal.SIGKILL
    resumed = project.run(*command)
    assert "Resuming at step 4" in resumed.out and not resumed.err
    killed, unstopped = project.only_run(), project.only_run("unstopped")
    assert rows(killed) == rows(unstopped)
    ends = [tracked(folder / "checkpoints/latest.pt") for folder in (killed, unstopped)]
    assert_same(*({name: end[name] for name in ("model", "target", "optimizer")} for end in ends))


def test_gan_logs_a_grid_at_each_score_and_saves_one_of_the_best(project):
    project.run("+exp=gan", "steps=250", "sample_every=100", *ONE_THREAD)
    folder = project.only_run()
    grids = {each["step"]: each["path"].read_bytes() for each in load_run(folder).media["samples"]}
    assert list(grids) == [99, 199, 249] and len(set(grids.values())) == 3
    best = min(rows(folder), key=lambda row: row["distance"])
    assert (folder / "best.png").read_bytes() == grids[best["step"]]
    assert record(folder)["result"] == best["distance"] < rows(folder)[0]["distance"]
    saved = tracked(folder / "checkpoints/latest.pt")
    assert saved["ema"]["n_averaged"] == 250
    assert not torch.equal(saved["ema"]["module.0.weight"], saved["generator"]["0.weight"])


def test_finetune_says_what_to_install(project):
    project.write("transformers.py", "raise ModuleNotFoundError('No module named transformers', name='transformers')")
    assert "pip install transformers" in project.run("+exp=finetune", code=2).err


@pytest.mark.slow
def test_finetune_warms_up_and_verifies_on_a_tiny_model_from_a_folder(project):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(project.dir / "tiny")
    config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(project.dir / "tiny")
    project.write("text.txt", "\n\n".join(" ".join(map(str, range(n, n + 20 + n % 7))) for n in range(1, 31)))
    command = ["+exp=finetune", "pretrained=tiny", "text=text.txt", "validation=5", "steps=6", "warmup=2", "lr=0.01"]
    project.run(*command, "eval_every=2", *ONE_THREAD)
    logged = rows(project.only_run())
    assert [row["lr"] for row in logged if "lr" in row] == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])
    losses = [row["val_loss"] for row in logged if "val_loss" in row]
    assert logged[-1]["best_loss"] == min(losses) < losses[0]
    assert "Exact: " in project.run("verify", "--steps=3", *command, "eval_every=2", *ONE_THREAD).out
