"""Permanent checkpoints, going back, NaN, hangs, time limits and frozen parameters."""

import json
import os
import re
import shlex

import pytest
import torch
from project import TRAINERS, assert_same, assert_same_run, record, rows, run_ranks
from safetensors.torch import load_file

slow = pytest.mark.slow
both = pytest.mark.parametrize("count", [1, pytest.param(2, marks=slow)])


def steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.pt"))


def child_of(project):
    return max(project.runs(), key=lambda folder: record(folder)["times"]["created"])


@pytest.mark.parametrize(
    ("form", "count"), [("steps", 1), pytest.param("nested", 1, marks=slow), pytest.param("steps", 2, marks=slow)]
)
def test_a_child_from_a_permanent_step_repeats_its_parents_bits(subject, form, count):
    command = ["+exp=subject", f"form={form}", f"length={20 if form == 'steps' else 4}", "loader.num_workers=0"]
    run_ranks(subject, count, *command, "checkpoint.keep_every=6", env={"STOP": "SIGTERM@13"}, codes=143)
    run_ranks(subject, count, *command)
    parent = subject.only_run()
    assert {6, 12, 20} <= set(steps(parent)) and 18 not in steps(parent)
    assert re.search(r"step-6.pt .*kept for good", subject.run("show", parent).out)
    subject.run("clean", "--yes")
    assert json.loads(subject.run("eval", parent, "--checkpoint", "6", "--json").out)["result"] < 0
    for spelling in (f"{parent}@6", parent / "checkpoints/step-12.pt"):
        assert "Warning" not in run_ranks(subject, count, f"resume={spelling}")[0].err
        assert child_of(subject) != parent
        assert_same_run(child_of(subject), parent)
    assert "finished already" in run_ranks(subject, count, f"resume={parent}@6")[0].out
    run_ranks(subject, count, f"resume={parent}@12", "lr=0.1")
    other = rows(child_of(subject))
    assert other[:2] == rows(parent)[:2] and other[-2]["lr"] == pytest.approx(10 * rows(parent)[-2]["lr"])
    assert "It has: 6, " in subject.refused(f"resume={parent}@7")


SPIKE = """
    import os, torch
    def main(run):
        cfg = run.cfg
        model = torch.nn.Linear(2, 1)
        model.register_buffer("mask", torch.full((2,), -torch.inf))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.GradScaler("cpu", enabled=cfg.scaled)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        data = torch.randn(20 * run.world_size, 2)
        data[12 * run.world_size] = torch.nan
        train, forward = run.loader("train", data, 1), run.parallel(model)
        for step in run.steps(20):
            batch = train.next()
            if run.step == cfg.get("look_at"):
                run.save("batch.pt", batch)
            if run.step in cfg.get("skip", ()):
                continue
            loss = forward(batch).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            run.log(**{cfg.called: loss}, best_so_far=torch.inf)
            if os.environ.get("STOP") == str(step):
                run.stop()
"""


@pytest.fixture
def spike(project):
    project.experiment("spike", SPIKE, "scaled: false\ncalled: loss\ncheckpoint: {every_steps: 2}")
    return project


@both
def test_a_nan_is_named_once_and_its_command_goes_back_to_skip_the_batch(spike, count):
    first = run_ranks(spike, count, "+exp=spike", env={"STOP": 16}, codes=75)[0].err
    assert first.count("is NaN or infinite") == 1 and "loss is NaN or infinite at step 12" in first
    assert "NaN or infinite" not in run_ranks(spike, count, "+exp=spike")[0].err
    parent = spike.only_run()
    assert record(parent)["nonfinite"] == {"step": 12, "name": "loss"} and steps(parent) == [12, 18, 20]
    assert "NaN" in spike.run("ls").out
    command = shlex.split(re.search(r"go back to it: python -m runner (.*)", first)[1])
    assert "Warning" not in run_ranks(spike, count, *command, "+look_at=12", "+skip=[12]")[0].err
    child = child_of(spike)
    assert torch.load(child / "batch.pt").isnan().all() and not record(child)["nonfinite"]
    assert torch.load(child / "checkpoints/latest.pt")["model"]["weight"].isfinite().all()


@pytest.mark.parametrize(("called", "found"), [("loss", "loss"), ("error", "model.weight")])
def test_on_nan_stop_fails_the_run_with_no_bad_checkpoint(spike, called, found):
    for _ in range(2):
        failed = spike.run("+exp=spike", f"called={called}", "diagnostics.on_nan=stop", code=1)
        assert f"{found} is NaN or infinite" in failed.err and "@12" in failed.err and "Traceback" not in failed.err
    assert record(spike.only_run())["status"] == "failed" and max(steps(spike.only_run())) == 12


def test_a_scalers_skipped_step_and_a_mask_are_no_alarm(spike):
    assert "Warning" not in spike.run("+exp=spike", "scaled=true", "diagnostics.on_nan=stop").err
    assert "warn" in spike.refused("+exp=spike", "diagnostics.on_nan=halt")


HANGS = """
    import os, pdb, re, sys, time, torch
    from runner.observers import watchdog
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 40
        def __getitem__(self, index):
            while index == int(os.environ.get("WORKER", -1)):
                time.sleep(0.1)
            return torch.ones(1)
    def main(run):
        watchdog.LEAST_STALL_SECONDS = 2
        model = torch.nn.Linear(1, 1)
        run.track(model=model)
        train, forward = run.loader("train", Slow(), 1, num_workers=1), run.parallel(model)
        for step in run.steps(8):
            forward(train.next()).sum().backward()
            how = os.environ.get("HOW") if step == 5 and run.rank == run.world_size - 1 else None
            time.sleep(0.3 if "PACE" in os.environ else 0)
            if how == "stall":
                time.sleep(float(os.environ["PACE"]))
            if how == "lock":
                re.match(r"(a+)+b", "a" * 64)
            if how == "debugger":
                read, write = os.pipe()
                if not os.fork():
                    time.sleep(9), os.write(write, b"continue\\n"), os._exit(0)
                pdb.Pdb(stdin=open(read), stdout=sys.stdout, nosigint=True).set_trace()
"""


@pytest.fixture
def hangs(project):
    project.experiment("hangs", HANGS, "checkpoint: {every_steps: 1}\ndiagnostics: {hang_seconds: 4}")
    return project


@slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_hang_writes_every_stack_names_the_rank_and_has_slurm_requeue_the_job(hangs, count):
    scontrol = hangs.write("bin/scontrol", '#!/bin/sh\necho "$@" >> asked')
    scontrol.chmod(0o755)
    env = {"WORKER": 5, "SLURM_JOB_ID": 77, "PATH": f"{scontrol.parent}:{os.environ['PATH']}"}
    first = run_ranks(hangs, count, "+exp=hangs", env=env, codes=75)[0]
    folder = hangs.only_run()
    log = (folder / "run.log").read_text()
    assert "has not moved for 4 s" in first.err and ("Rank 1 is behind" in first.err) == (count == 2)
    assert "in __getitem__" in log and all(f"a worker of rank {rank} " in log for rank in range(count))
    assert (record(folder)["status"], record(folder)["stopped_by"]) == ("stopped", "diagnostics.hang_seconds")
    assert (hangs.dir / "asked").read_text() == "requeue 77\n"
    assert "Resuming at step" in run_ranks(hangs, count, "+exp=hangs")[0].out
    assert record(folder)["stopped_by"] is None


@slow
def test_a_hang_that_holds_the_interpreter_is_ended_too(hangs):
    assert "No thread has run" in hangs.run("+exp=hangs", env={"HOW": "lock"}, code=-9).err
    assert "in match" in (hangs.only_run() / "run.log").read_text()


@slow
def test_a_debuggers_pause_on_any_rank_is_no_hang(hangs):
    assert "has not moved" not in "".join(
        each.text for each in run_ranks(hangs, 2, "+exp=hangs", env={"HOW": "debugger"})
    )


@slow
def test_with_no_limit_a_stall_writes_the_stacks_once_and_the_run_goes_on(hangs):
    hangs.edit(
        "experiments/hangs.py", "def main", "watchdog.LEAST_STALL_SECONDS, watchdog._TIMES_USUAL = 2, 4\ndef main"
    )
    result = hangs.run("+exp=hangs", "diagnostics.hang_seconds=null", env={"HOW": "stall", "PACE": 8})
    assert result.err.count("It goes on") == 1
    assert (hangs.only_run() / "run.log").read_text().count("The stacks of rank 0") == 1


@both
def test_a_time_limit_stops_the_run_and_each_attempt_gets_further(subject, count):
    command = ["+exp=subject", "length=5", "loader.num_workers=0"]
    run_ranks(subject, count, *command, "name=whole")
    for step in (1, 2):
        stopped = run_ranks(subject, count, *command, "checkpoint.stop_after_seconds=0", codes=75)[0]
        assert f"Stopped by checkpoint.stop_after_seconds, saved at step {step}" in stopped.err
    assert record(subject.only_run("runs/subject"))["stopped_by"] == "checkpoint.stop_after_seconds"
    run_ranks(subject, count, *command, "checkpoint.stop_after_seconds=1000")
    assert_same_run(*subject.runs())


FROZEN = """
    import os, torch
    from torch import nn
    def main(run):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
        model[0].weight.data += float(os.environ.get("BASE", 0))
        for phase, trained in enumerate((model[2], model[1])):
            model.requires_grad_(False), trained.requires_grad_(True)
            optimizer = torch.optim.SGD(trained.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(4):
                model(torch.randn(4)).square().sum().backward()
                optimizer.step(), optimizer.zero_grad()
                model[0].bias.data[1] += 0.01 * (step == 2)  # A frozen one that changes all the same.
                run.log(score=abs(run.step - 1))
                if os.environ.get("STOP") == str(run.step):
                    run.stop()
        last = [p.sum().item() for p in model.parameters()]
        run.load_best()
        return last + [p.sum().item() for p in model.parameters()]
"""


@slow
def test_frozen_parameters_are_left_out_only_while_the_code_rebuilds_them(project):
    project.experiment("frozen", FROZEN, "checkpoint: {monitor: score, mode: min}")
    project.run("+exp=frozen", "name=whole")
    command, whole = ["+exp=frozen", "checkpoint.frozen=skip"], project.only_run()
    for step, left_out in ((1, {"0.weight", "0.bias", "1.weight", "1.bias"}), (5, {"0.weight"})):
        project.run(*command, env={"STOP": step}, code=75)
        saved = torch.load(project.only_run("runs/frozen") / "checkpoints/latest.pt")["model"]
        assert {key for key, value in saved.items() if value is None} == left_out
    assert "leaves out model.0.weight" in project.refused(*command, env={"BASE": 1})
    project.run(*command)
    folder = project.only_run("runs/frozen")
    assert record(folder)["result"] == record(whole)["result"]
    assert project.run("eval", folder).out.splitlines()[-1] == project.run("eval", whole).out.splitlines()[-1]
    assert "Repeat the command" in project.run(*command, "name=unstopped", code=2).err
    assert project.run(*command, "name=unstopped").out.splitlines()[-1] == f"result: {record(whole)['result']}"
    for choice in ("best", "latest"):
        for run in (folder, whole):
            project.run("export", run, "--checkpoint", choice, "-o", f"{run.parent.name}.pt")
        assert_same(*(torch.load(project.dir / name) for name in ("frozen.pt", "whole.pt")))


LORA = """
    import os, peft, torch, transformers
    def main(run):
        config = transformers.GPT2Config(vocab_size=run.cfg.words, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
        model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
        run.track(model=model, optimizer=optimizer)
        forward = run.parallel(model)
        for step in run.steps(run.cfg.steps):
            x = torch.randint(100, (2, 8))
            loss = forward(input_ids=x, labels=x).loss
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
            run.log(loss=loss)
            if os.environ.get("STOP") == str(step):
                run.stop()
"""


@slow
def test_a_lora_model_resumes_exactly_from_a_small_checkpoint(project):
    project.libraries = TRAINERS
    project.experiment("lora", LORA, "words: 8000\nsteps: 4\ncheckpoint: {monitor: loss}")
    run_ranks(project, 2, "+exp=lora", "name=whole")
    run_ranks(project, 2, "+exp=lora", "checkpoint.frozen=skip", env={"STOP": 1}, codes=75)
    assert "not exact" not in run_ranks(project, 2, "+exp=lora", "checkpoint.frozen=skip")[0].err
    small, whole = project.runs()
    assert rows(small) == rows(whole)
    assert (small / "checkpoints/latest.pt").stat().st_size < 0.05 * (whole / "checkpoints/latest.pt").stat().st_size
    for folder in (small, whole):
        project.run("export", folder, "-o", f"{folder.parent.name}.safetensors")
    assert_same(*(load_file(project.dir / f"{name}.safetensors") for name in ("lora", "whole")))
    assert "checkpoint.frozen=skip leaves them out" in project.run("+exp=lora", "words=220000", "steps=1").out


def test_a_child_from_an_earlier_step_is_marked_if_it_loads_what_its_parent_saved_later(project):
    code = """
        def main(run):
            run.save("table.json", 0)
            total = 0
            for step in run.steps(9):
                total += run.load("table.json")
                if step == 2:
                    run.save("table.json", 10)
            return total
    """
    project.experiment("x", code, "checkpoint: {keep_every: 1}")
    project.run("+exp=x")
    parent = project.only_run()
    for step in (1, 3):
        project.run(f"resume={parent}@{step}")
    children = {each["parent"]["step"]: each for each in map(record, project.runs()) if each["parent"]}
    assert "loaded table.json, which the parent saved after" in children[1]["inexact"][0]
    assert children[3]["result"] == 60 and "inexact" not in children[3]
