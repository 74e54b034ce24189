"""A project grows, and its runs are still found."""

import json
import re
import shlex

import pytest
from project import TRAINERS, assert_same_run, record

COUNT = """
    import os, signal, torch
    def main(run):
        '''Counts.'''
        total = torch.zeros(1)
        run.track(total=total)
        for epoch in run.epochs(run.cfg.epochs):
            total += run.cfg.lr
            if os.environ.get("STOP") == str(epoch):
                run.stop()
        return total.item()
"""
CONFIG = "configs/exp/count.yaml"


@pytest.fixture
def count(project):
    project.experiment("count", COUNT, "epochs: 4\nlr: 1\nworkers: 2\nnet: {width: 1}")
    return project


def remedy(text):
    return shlex.split(re.search(r"in the config: (.*)", text)[1])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lr: 1", "lr: 1\nsmoothing: 0.0"),
        ("width: 1", "width: 1, act: 'a b', sizes: [1, 2]"),
        ("workers: 2\n", ""),
        ("workers: 2", "workers: 8"),
    ],
)
def test_a_near_twin_is_named_and_its_remedy_finds_it(count, old, new):
    count.run("+exp=count")
    first = count.only_run()
    count.edit(CONFIG, old, new)
    warning = count.run("+exp=count", env={"STOP": 1}, code=75).err
    assert f"This is a new run. runs/count/{first.name}" in warning
    found = count.run("+exp=count", *remedy(warning)).out
    assert f"{first.name} has finished already" in found and ("with another workers" in found) == (new == "workers: 8")


def test_rules_in_the_config_resume_earlier_runs_and_group_them(count):
    count.run("+exp=count", "seed=1")
    count.run("+exp=count", env={"STOP": 1}, code=75)
    count.edit(
        CONFIG, "workers: 2", "workers: 8\nsmoothing: 0.0\ndirectory: {ignore: [workers], assume: {smoothing: 0.0}}"
    )
    assert "Resuming at epoch 2" in count.run("+exp=count").out
    assert "Warning" not in count.run("+exp=count", "seed=2", "workers=1").err
    assert "has finished already" in count.run("+exp=count", "seed=2").out
    count.run("+exp=count", "smoothing=0.1")
    assert len(count.runs()) == 4
    groups = json.loads(count.run("compare", "--json").out)
    assert sorted(len(group["runs"]) for group in groups) == [1, 3]
    assert "cannot hold seed" in count.refused("+exp=count", "directory.ignore=[seed]")


def test_a_longer_loop_and_an_unfinished_twin_are_named(count):
    count.run("+exp=count")
    warning = count.run("+exp=count", "epochs=6", env={"STOP": 0}, code=75).err
    command = shlex.split(re.search(r"as its child: python -m runner (.*)", warning)[1])
    assert "Resuming at epoch 4" in count.run(*command).out
    warning = count.run("+exp=count", "epochs=6", "lr=2").err
    assert "is unfinished, and differs only in lr (1, now 2)" in warning
    assert "Resuming at epoch 1" in count.run(*shlex.split(re.search(r"python -m runner (.*)", warning)[1])).out


@pytest.mark.slow
def test_ordinary_new_runs_raise_no_alarm_and_a_sweep_says_it_once(count):
    count.run("+exp=count", "+extra=1")
    for arguments in ([], ["lr=2"], ["seed=1"], ["epochs=2"], ["+other=1"], ["-m", "lr=3,4", "epochs=1,3"]):
        assert "Warning" not in count.run("+exp=count", *arguments).err, arguments
    count.edit(CONFIG, "lr: 1", "lr: 1\nsmoothing: 0.0")
    assert count.run("-m", "+exp=count", "lr=1,2").text.count("This is a new run") == 1


def test_a_drawn_seed_is_not_taken_for_a_given_one(count):
    count.run("+exp=count", "seed=null")
    seed = record(count.only_run())["params"]["seed"]
    assert "finished already" in count.run("+exp=count", "seed=null", "workers=3", "directory.ignore=[workers]").out
    assert "finished already" not in count.run("+exp=count", f"seed={seed}").out


@pytest.mark.parametrize("snapshot", ["project", "none"])
def test_comments_docstrings_and_formatting_are_no_change_of_code(count, snapshot):
    command, file = ["+exp=count", f"snapshot={snapshot}"], "experiments/count.py"
    count.run(*command, env={"STOP": 1}, code=75)
    count.edit(file, "'''Counts.'''", '"""Adds up."""\n\n    # A comment.')
    count.edit(file, "torch.zeros(1)", "torch.zeros(\n        1,\n    )")
    assert "Warning" not in count.run(*command, env={"STOP": 2}, code=75).err
    count.edit(file, "+= run.cfg.lr", "-= run.cfg.lr")
    assert ("is not possible" in count.refused(*command)) == (snapshot == "none")
    count.edit(file, "-= run.cfg.lr", "+= run.cfg.lr  # Another.")
    assert "result: 4.0" in count.run(*command).out
    assert "finished already" in count.run(*command).out


def test_a_docstring_that_the_code_reads_is_code(count):
    count.edit("experiments/count.py", "total.item()", "main.__doc__")
    count.run("+exp=count")
    count.edit("experiments/count.py", "Counts.", "Adds.")
    assert "has changed since" in count.refused("+exp=count")


@pytest.mark.slow
def test_init_from_takes_a_glob_or_a_name_that_matches_one_run(subject):
    subject.run("-m", "+exp=subject", "name=pre", "seed=0,1", "length=5", "device.threads=1")
    subject.run(
        "-m",
        "+exp=subject",
        "name=post",
        "seed=0,1",
        "length=5",
        "device.threads=1",
        "init_from=runs/pre/*seed=${seed}-*",
    )
    source = subject.runs("runs/pre")[1]
    for name, spelling in (("path", source), ("folder", source.name)):
        subject.run("+exp=subject", f"name={name}", "seed=1", "length=5", "device.threads=1", f"init_from='{spelling}'")
        assert_same_run(subject.only_run(f"runs/{name}"), subject.runs("runs/post")[1])
    assert "matches 2 paths" in subject.refused("+exp=subject", "init_from=pre")
    assert "Nothing matches" in subject.refused("+exp=subject", "init_from=runs/pre/*seed=7-*")
    assert "init_from: loaded" in subject.run("+exp=subject", "length=5", "init_from=path").out


WRAPPED = """
    import peft, torch, transformers
    def main(run):
        config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        base = transformers.GPT2LMHeadModel(config)
        if run.cfg.init_from is None:
            base.save_pretrained("head"), base.transformer.save_pretrained("body")
            torch.save(base.state_dict(), "old/pytorch_model.bin")
        lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        model = peft.get_peft_model(base, lora)
        if run.cfg.init_from is None:
            model.save_pretrained("adapter")
        run.track(model=model)
        sums = lambda lora: [p.sum().item() for name, p in model.named_parameters() if ("lora_" in name) == lora]
        return {"base": sums(False), "adapter": sums(True)}
"""


@pytest.mark.slow
def test_init_from_gives_a_hugging_face_folder_to_a_peft_model(project):
    project.libraries = TRAINERS
    project.experiment("wrapped", WRAPPED)
    (project.dir / "old").mkdir()
    project.run("+exp=wrapped", "name=first")
    first = record(project.only_run())["result"]
    for folder, part in (("head", "base"), ("body", "base"), ("old", "base"), ("adapter", "adapter")):
        assert "init_from:" not in project.run("+exp=wrapped", f"name={folder}", "seed=1", f"init_from={folder}").err
        got = record(project.only_run(f"runs/{folder}"))["result"]
        assert {key for key in got if got[key] == first[key]} == {part}
