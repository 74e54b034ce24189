"""Every run checks itself: it names what a resume would lose, and nothing else."""

import importlib.util
import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from project import Project, assert_same_run, record, rows

from runner import Run
from runner.checkpoint import BestAndLatest

SCRIPT = """
import collections, contextlib, copy, dataclasses, functools, itertools, os, random, signal, time, types
import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from tqdm import tqdm

class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = self.count = 0

    def update(self, value):
        self.total += value
        self.count += 1
        self.average = self.total / self.count

{module}

def main(run):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train = run.loader("train", torch.randn(8, 2), 4, shuffle=True)
    run.track(model=model, optimizer=optimizer)
{above}
    for {head}:
        for x in train:
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
{inside}
        run.log(loss=loss)
        if os.environ.get("STOP") == str(run.step):
            os.kill(os.getpid(), signal.SIGTERM) if run.dir.joinpath("run.json").exists() else run.stop()
    return {result}
"""


def script(above="", inside="", module="", result="None", head="epoch in run.epochs(5)"):
    parts = {"above": (above, 4), "inside": (inside, 8), "module": (module, 0)}
    texts = {key: textwrap.indent(textwrap.dedent(text), " " * width) for key, (text, width) in parts.items()}
    return SCRIPT.format(**texts, result=result, head=head)


def run_script(folder, text, name="run"):
    path = folder / "script.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("script", path)
    module = sys.modules["script"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        with Run(folder / name, checkpoint=BestAndLatest(every_steps=2)) as run:
            return module.main(run)
    finally:
        del sys.modules["script"]


LOST = {
    "counter": ("seen", "s = run.state(seen=0)", script("seen = 0", "seen += 1; run.log(seen=seen)")),
    "best so far": (
        "best",
        "run.state(best=",
        script("best = 9.0", "if loss < best:\n    best = loss.item()", result="best"),
    ),
    "history": (
        "losses",
        "run.track(losses=losses)",
        script("losses = []", "losses.append(loss.item())", result="sum(losses)"),
    ),
    "meter": (
        "meter.",
        "run.track(meter=meter)",
        script("meter = Meter()", "meter.update(loss.item()); run.log(mean=meter.average)"),
    ),
    "beside a clock": (
        "stats.seen",
        "run.track(stats=stats)",
        script(
            "stats = types.SimpleNamespace(seen=0, spent=0.0); began = time.time()",
            "stats.spent += time.time() - began; stats.seen += 1; run.log(n=stats.seen)",
        ),
    ),
    "scheduler": (
        "plan",
        "run.track(plan=plan)",
        script("plan = torch.optim.lr_scheduler.StepLR(optimizer, 9)", "plan.step()"),
    ),
    "moving average": (
        "ema",
        "run.track(ema=ema)",
        script("ema = copy.deepcopy(model)", "ema.bias.data.lerp_(model.bias.data, 0.1)", result="ema(x).sum()"),
    ),
    "generator": ("rng", "run.track(rng=rng)", script("rng = np.random.default_rng(0)", "run.log(draw=rng.random())")),
    "iterator": ("rates", "loop's counter", script("rates = itertools.cycle([1, 2, 3])", "run.log(rate=next(rates))")),
    "global": (
        "CALLS",
        "run.state(CALLS=0)",
        script(
            module="CALLS = 0\ndef call():\n    global CALLS\n    CALLS += 1\n    return CALLS",
            inside="run.log(n=call())",
        ),
    ),
    "class attribute": (
        "Meter.made",
        "run.state(made=",
        script("Meter.made = 0", "Meter.made += 1; run.log(n=Meter.made)"),
    ),
    "read by the model": (
        "STEP['n']",
        "run.track(STEP=STEP)",
        script(
            module="STEP = {'n': 0}\nclass Warm(nn.Module):\n    def forward(self, x):\n        return x * STEP['n']",
            above="net = nn.Sequential(Warm())",
            inside="run.log(y=net(loss)); STEP['n'] += 1",
        ),
    ),
    "sampler that shuffles its own list": (
        "sampler.order",
        "run.track(sampler=sampler)",
        script(
            module="class Own:\n    def __init__(self):\n        self.order = list(range(40))\n    def __iter__(self):\n        random.shuffle(self.order)\n        return iter(self.order)",
            above="sampler = Own(); other = run.loader('other', torch.arange(40), 40, sampler=sampler)",
            inside="run.log(first=next(iter(other))[0])",
        ),
    ),
    "vocabulary": (
        "words",
        "run.track(words=words)",
        script("words = {}", "if epoch not in words:\n    words[epoch] = len(words)\nrun.log(n=words[epoch])"),
    ),
    "first value": (
        "first",
        "run.state(first=",
        script("first = None", "if first is None:\n    first = loss.item()\nrun.log(gain=first - loss)"),
    ),
    "starts late": (
        "late",
        "run.state(late=0)",
        script("late = 0", "if epoch >= 1:\n    late += 1\nrun.log(late=late)"),
    ),
    "torch's generator": (
        "own",
        "run.track(own=own)",
        script("own = torch.Generator().manual_seed(0)", "run.log(draw=torch.rand(1, generator=own))"),
    ),
    "config": (
        "cfg.tau",
        "run.track(cfg=cfg)",
        script("cfg = OmegaConf.create({'tau': 1.0})", "run.log(tau=cfg.tau); cfg.tau *= 0.5"),
    ),
    "table": (
        "table",
        "run.track(table=table)",
        script(
            "import pandas; table = pandas.DataFrame(columns=['a'])",
            "table.loc[len(table)] = [loss.item()]; run.log(least=table.a.min())",
        ),
    ),
    "a bar's count": (
        "bar.n",
        "the loop's counter",
        script("bar = tqdm(total=5)", "run.log(done=bar.n); bar.update()"),
    ),
    "another function": (
        "shape",
        "in every iteration",
        script("shape = abs", "if epoch == 1:\n    shape = lambda x: -x\nrun.log(y=shape(loss))"),
    ),
    "another loader": (
        "train",
        "in every iteration",
        script("hard = run.loader('hard', torch.ones(4, 2))", "if epoch == 1:\n    train = hard"),
    ),
    "zip": (
        "zip",
        "rates[epoch]",
        script(head="epoch, rate in zip(run.epochs(5), range(9))", inside="run.log(rate=rate)"),
    ),
    "enumerate on another line": (
        "enumerate",
        "its own counter",
        script("bar = tqdm(enumerate(run.epochs(5)), disable=True)", "run.log(n=n)", head="n, epoch in bar"),
    ),
    "islice": ("islice", "break", script(head="epoch in itertools.islice(run.epochs(9), 5)")),
}


@pytest.mark.parametrize(("path", "fix", "text"), LOST.values(), ids=LOST)
def test_what_a_resume_would_lose_is_named_once_and_again_when_it_is_lost(
    tmp_path, monkeypatch, caplog, path, fix, text
):
    monkeypatch.setenv("STOP", "2")
    run_script(tmp_path, text)
    (warning,) = caplog.messages
    assert f"\n  {path}" in warning and "script.py" in warning and fix in warning
    caplog.clear()
    run_script(tmp_path, text)
    assert f"This run is not exact, and is marked so:\n  {path}" in caplog.text


def test_a_list_of_the_loop_is_named_when_it_begins(tmp_path, caplog):
    run_script(tmp_path, script(head="epoch in list(run.epochs(5))"))
    assert "list around the loop" in caplog.text


HARMLESS = {
    "timers": script(
        "began = last = time.time(); times, spent, timed, clock = [], 0.0, 0, Meter()",
        """
        now = time.time(); dt = now - last; last = now
        times.append(dt); spent += dt; timed += 1; clock.update(dt)
        run.log(rate=timed / (spent + 1), slowest=max(times), usual=clock.average, n_timed_per_s=clock.count / clock.total)
        """,
    ),
    "a timer class": script(
        module="class Timer:\n    total = 0\n    def __enter__(self):\n        self.t = time.perf_counter()\n    def __exit__(self, *e):\n        self.total += time.perf_counter() - self.t",
        above="timer = Timer()",
        inside="with timer:\n    print(timer.total)",
    ),
    "temporaries": script(
        "loss = y = None; box = types.SimpleNamespace()",
        "y = loss * 2; box.last = y; run.log(y=box.last)",
        result="[y, box.last, epoch]",
    ),
    "meters that are reset": script(
        "meters = {'a': Meter(), 'b': Meter()}",
        "for m in meters.values():\n    m.reset()\nmeters['a'].update(1); run.log(a=meters['a'].average)",
    ),
    "a library's metric that is reset": script(
        "import torchmetrics; mean = torchmetrics.MeanMetric()",
        "mean.reset(); mean.update(loss); run.log(mean=mean.compute())",
    ),
    "scratch space": script(
        "scratch, room = [], torch.zeros(1)",
        "scratch.clear(); scratch.append(loss); room.copy_(scratch[0].data); run.log(r=room)",
    ),
    "the same condition twice": script(
        inside="if epoch % 2:\n    extra = loss * 2\nprint(1)\nif epoch % 2:\n    run.log(extra=extra)"
    ),
    "the last evaluation": script(inside="if epoch % 3 == 0 or epoch == 4:\n    score = loss.item()", result="score"),
    "caches": script(
        module="TABLE = {}\ndef square(n):\n    if n not in TABLE:\n        TABLE[n] = n * n\n    return TABLE[n]\n@functools.lru_cache\ndef cube(n):\n    return n ** 3",
        above="mask = None",
        inside="if mask is None:\n    mask = torch.ones(x.shape[1])\nrun.log(n=square(epoch) + cube(epoch) + mask.sum())",
    ),
    "a hook's output": script(
        "seen = {}; model.register_forward_hook(lambda m, i, out: keep(seen, out))",
        "run.log(out=seen['out'].sum())",
        "def keep(table, out):\n    table['out'] = out",
    ),
    "a hook that updates": script(
        "seen = {}; model.register_forward_hook(lambda m, i, out: seen.update(out=out))",
        "run.log(out=seen['out'].sum())",
    ),
    "a counter that only delays a timing": script(
        "own_steps, speed = 0, 0.0", "if own_steps >= 1:\n    speed = 1 / time.time()\nown_steps += 1"
    ),
    "a config that is set anew": script(
        "cfg = OmegaConf.create({'tau': 1.0, 'k': 2})", "cfg.tau = epoch / 2; run.log(tau=cfg.tau * cfg.k)"
    ),
    "a tracked generator": script(
        "own = torch.Generator(); run.track(own=own)", "run.log(draw=torch.rand(1, generator=own))"
    ),
    "never read": script("log = []", "log.append(loss.item())"),
    "display and config": script(
        "cfg = OmegaConf.create({'a': {'b': 1}}); bar = tqdm(total=5); file = open(run.dir / 'f', 'a')",
        "bar.update(cfg.a.b); print(loss, file=file)",
    ),
    "a frozen teacher": script(
        "teacher = nn.Sequential(nn.Linear(2, 1), nn.Dropout())", "teacher.eval(); run.log(t=teacher(x).sum())"
    ),
    "a schedule of the epoch": script(
        "options = types.SimpleNamespace(rate=1)",
        "options.rate = 0.5 ** epoch; optimizer.param_groups[0]['lr'] = options.rate",
    ),
    "ignored": script(
        "seen, box = 0, types.SimpleNamespace(m=Meter()); same = box.m; run.ignore('seen', 'box.m')",
        "seen += 1; same.update(seen); print(same.average)",
    ),
    "a counter that nobody uses": script(head="_, epoch in enumerate(tqdm(run.epochs(5), disable=True))"),
}


@pytest.mark.parametrize("text", HARMLESS.values(), ids=HARMLESS)
def test_timers_temporaries_and_caches_raise_no_alarm(tmp_path, monkeypatch, caplog, text):
    monkeypatch.setenv("STOP", "2")
    for _ in range(2):
        run_script(tmp_path, text)
    assert not caplog.text and rows(tmp_path / "run")[-1]["step"] == 4


def test_a_resume_that_is_known_to_differ_goes_on_and_says_so_in_its_record(project):
    project.experiment("x", LOST["counter"][2])
    assert project.run("+exp=x", env={"STOP": 1}, code=143).err.count("seen (experiments/x.py, in main)") == 1
    assert "inexact" not in record(project.only_run())
    assert "it was 2, and is now 0" in project.run("+exp=x").err
    (cause,) = record(project.only_run())["inexact"]
    assert cause.startswith("seen (experiments/x.py") and record(project.only_run())["status"] == "finished"


def test_what_a_finished_loop_on_the_way_has_lost_marks_the_resume_too(project):
    code = """
        import os
        def total(run):
            count = 0
            for _ in run.steps(4):
                count += 1
            return count

        def main(run):
            run.track(a=[])
            first = total(run)
            for _ in run.steps(3):
                run.log(first=first)
                if "STOP" in os.environ:
                    run.stop()
    """
    project.experiment("x", code, "checkpoint: {every_steps: 1}")
    project.run("+exp=x", env={"STOP": 1}, code=75)
    assert "count (experiments/x.py, in total)" in project.run("+exp=x").err and record(project.only_run())["inexact"]


def test_a_constant_that_comes_out_otherwise_on_a_resume_is_named(project):
    project.experiment("x", script("mixing = np.random.default_rng().random(3)", "run.log(m=mixing.sum())"))
    assert "not be exact" not in project.run("+exp=x", env={"STOP": 1}, code=143).err
    assert "mixing (experiments/x.py, in main) is built otherwise" in project.run("+exp=x").err


@pytest.mark.parametrize("value", ["os.getpid()", "epoch"])
def test_rows_that_a_killed_attempt_logged_past_its_checkpoint_are_compared(project, value):
    inside = f"""
    run.log(value={value}, t=time.time() - began, gpu_memory=os.getpid())
    if epoch == 3 and "KILL" in os.environ:
        time.sleep(0.3), os.kill(os.getpid(), 9)
    """
    project.experiment("x", script("began = time.time()", inside), "checkpoint: {every_steps: 2}")
    project.run("+exp=x", env={"KILL": 1}, code=-9)
    said = project.run("+exp=x").err
    assert (
        ("value at step 2 was" in said) == bool(said) == ("inexact" in record(project.only_run())) == (value != "epoch")
    )


def test_verify_names_a_replacement_that_it_does_not_reach_and_is_not_blinded_by_a_clock(project):
    late = "if epoch == 4:\n    optimizer2 = torch.optim.Adam(model.parameters())\noptimizer2.step()"
    project.experiment("x", script("optimizer2 = optimizer", late))
    assert "optimizer2 (experiments/x.py, in main) is given a new" in project.run("verify", "+exp=x", code=1).out
    above = "stats = types.SimpleNamespace(began=time.time(), busy=0.0, n=0); run.track(stats=stats)"
    inside = "stats.busy += time.time() - stats.began; stats.n += {}"
    project.experiment("x", script(above, inside.format(1), result="{'n': stats.n, 'seconds': stats.busy}"))
    assert "Exact: " in project.run("verify", "+exp=x").out
    project.experiment("x", script(above, inside.format("os.getpid()")))
    assert "stats.n, after epoch 0" in project.run("verify", "+exp=x", code=1).out


def test_verify_passes_meters_of_time_that_each_epoch_makes_and_tracks(project):
    inside = """
    clock, losses = Meter(), Meter()
    run.track(clock=clock, losses=losses)
    for _ in run.steps(3):
        clock.update(time.time() - began), losses.update(loss.item())
    """
    project.experiment("x", script("began = time.time()", inside))
    assert "Exact: " in project.run("verify", "+exp=x", "--steps", 2).out


def test_a_gradient_into_a_restored_tensor_that_lost_its_graph_is_named(project):
    inside = """
    for _ in run.steps(2):
        model.kept.append(model(x).sum())
        if os.environ.get("STOP") == "1":
            run.stop()
    sum(model.kept).backward(), model.kept.clear()
    """
    project.experiment("x", script("model.kept = []", inside))
    project.run("+exp=x", env={"STOP": 1}, code=75)
    assert "model.kept was saved with an autograd graph" in project.run("+exp=x").err
    assert record(project.only_run())["inexact"]


@pytest.mark.skipif(not importlib.util.find_spec("tokenizers"), reason="needs tokenizers")
def test_verify_passes_a_tokenizer_that_pads_a_timing_counter_and_a_config(project):
    above = """
    from tokenizers import Tokenizer, models
    tokenizer, cfg = Tokenizer(models.WordLevel({"a": 0}, unk_token="a")), OmegaConf.create({"a": {"b": 1}})
    began, tokens = time.time(), 0
    """
    inside = """
    tokenizer.enable_padding(length=4)
    tokens += len(tokenizer.encode("a").ids) * cfg.a.b
    run.log(rate=tokens / (time.time() - began))
    """
    project.experiment("x", script(above, inside))
    assert "Exact: " in project.run("verify", "+exp=x", "--steps", 2).out


HOLDERS = {
    "attribute": ("types.SimpleNamespace(part={})", "{}.part"),
    "slots": ("Slots({})", "{}.part"),
    "dict": ("dict(key={})", "{}['key']"),
    "list": ("[None, {}]", "{}[1]"),
    "long list": ("[{}] + [None] * 50", "{}[0]"),
}
STATES = {
    "number": ("0", "{0} += 1", "{0}"),
    "list": ("[]", "{0}.append(1)", "len({0})"),
    "tensor": ("torch.zeros(9)", "{0}[3] += 1", "{0}.sum()"),
    "array": ("np.zeros(9)", "{0}[:] = {0} + 1", "{0}.sum()"),
    "generator": ("random.Random(0)", "{0}.random()", "{0}.random()"),
    "meter": ("Meter()", "{0}.update(1)", "{0}.total"),
}
SLOTS = "@dataclasses.dataclass(slots=True)\nclass Slots:\n    part: object\n"


def hide(project, home, holders, state, tracked):
    start, change, read = STATES[state]
    path = "secret"
    for holder in holders:
        start = HOLDERS[holder][0].format(start)
    for holder in reversed(holders):
        path = HOLDERS[holder][1].format(path)
    body, value = change.format(path), read.format(path)
    function = f"def advance():\n    {{}} secret\n    {body}\n    return {value}\n"
    track = "\nrun.track(secret=secret)" * (tracked and home == "local" and start != "0")
    if home == "local":
        return script(f"secret = {start}{track}", f"{body}\nrun.log(value={value})", SLOTS)
    if home == "closure":
        maker = textwrap.indent(f"secret = {start}\n{function.format('nonlocal')}return advance", "    ")
        return script("advance = make()", "run.log(value=advance())", f"{SLOTS}def make():\n{maker}")
    module = f"{SLOTS}secret = {start}\n{function.format('global')}"
    if home == "module":
        return script(inside="run.log(value=advance())", module=module)
    project.write("helpers.py", script(module=module))
    return script(inside="run.log(value=helpers.advance())", module="import helpers")


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["local", "local", "closure", "module", "other module"]),
    st.lists(st.sampled_from(list(HOLDERS)), max_size=4),
    st.sampled_from(list(STATES)),
    st.booleans(),
)
def test_state_hidden_anywhere_is_restored_or_named_by_the_run_and_by_verify(
    tmp_path_factory, home, holders, state, tracked
):
    project = Project(tmp_path_factory.mktemp("hidden"))
    text = hide(project, home, holders, state, tracked)
    project.experiment("x", text)
    said = project.run("+exp=x", env={"STOP": 2}, code=143).err
    said_later, verdict = project.run("+exp=x").err, project.run("verify", "+exp=x", "--steps", 2, code=None)
    if "track(secret" in text:
        project.run("+exp=x", "directory.root=whole")
        assert_same_run(project.only_run(), project.only_run("whole"))
        assert not said_later and "not be exact" not in said and verdict.code == 0
    else:
        assert all("secret" in each for each in (said, said_later, verdict.out)) and verdict.code == 1
        assert "secret" in json.dumps(record(project.only_run())["inexact"])


BUNDLED = {
    "digits": ["epochs=2", "++patience=3", "++accumulate=2"],
    "foo": ["epochs=2"],
    "gan": ["steps=4", "sample_every=2"],
    "char_lm": ["steps=4", "eval_every=2", "width=8", "length=8", "batch_size=4", "text=text.txt"],
    "dqn": ["steps=12", "batch_size=4", "eval_every=6", "episodes=1", "target_every=3", "width=8"],
}


def without_each_name(name):
    file = "runner/trainer.py" if name == "digits" else f"experiments/{name}.py"
    source = (Path(__file__).parents[1] / file).read_text()
    for call in re.findall(r"run\.track\(.*\)", source):
        for tracked in re.findall(r"(\w+)=", call):
            shorter = re.sub(rf"\b{tracked}=\w+(, )?", "", call)
            if tracked != "scaler":  # It is switched off in float32.
                yield pytest.param(name, tracked, source.replace(call, shorter), id=f"{name}-{tracked}")


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_experiment_raises_no_alarm(project, name):
    project.write("text.txt", " ".join(map(str, range(250))))
    assert not project.run(f"+exp={name}", *BUNDLED[name], "checkpoint.every_steps=3", "device=cpu").err


@pytest.mark.parametrize(("name", "tracked", "source"), [each for name in BUNDLED for each in without_each_name(name)])
@pytest.mark.slow
def test_a_bundled_experiment_with_one_name_left_out_names_it(project, name, tracked, source):
    project.write("text.txt", " ".join(map(str, range(250))))
    project.write(f"experiments/{name}.py", source)
    command = [f"+exp={name}", f"entry=experiments.{name}:main", *BUNDLED[name], "checkpoint.every_steps=3"]
    said = project.run(*command, "device=cpu", code=None).err
    assert f"run.track({tracked}={tracked})" in said or "untracked parameters" in said
