"""Whatever a loop changes and can still read comes back, with no `run.track`."""

import importlib.util
import sys

import pytest
import torch
from project import assert_same, assert_same_run, record, rows
from scripts import script

from runner import Run, RunnerError
from runner.checkpoint import BestAndLatest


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


EXACT = {
    "counter": script("seen = 0", "seen += 1; run.log(seen=seen)"),
    "best so far": script("best = 9.0", "if loss < best:\n    best = loss.item()", result="best"),
    "history": script("losses = []", "losses.append(loss.item())", result="sum(losses)"),
    "meter": script("meter = Meter()", "meter.update(loss.item()); run.log(mean=meter.average)"),
    "weak proxies": script(
        module="import weakref",
        above="meter = Meter(); seen = [weakref.proxy(meter)]",
        inside="seen.append(weakref.proxy(meter := Meter()) if epoch == 1 else seen[-1]); seen[-1].update(epoch)",
        result="meter.average",
    ),
    "scheduler": script("plan = torch.optim.lr_scheduler.StepLR(optimizer, 2)", "plan.step()"),
    "moving average": script(
        "ema = copy.deepcopy(model)", "ema.bias.data.lerp_(model.bias.data, 0.1)", result="ema(x).sum()"
    ),
    "generators": script(
        "a, b, c = np.random.default_rng(0), torch.Generator().manual_seed(0), random.Random(0)",
        "run.log(draw=a.spawn(1)[0].random() + torch.rand(1, generator=b) + c.gauss())",
    ),
    "iterator of a list": script("rates = iter([1, 2, 3, 4, 5])", "run.log(rate=next(rates))"),
    "global": script(
        module="CALLS = 0\ndef call():\n    global CALLS\n    CALLS += 1\n    return CALLS", inside="run.log(n=call())"
    ),
    "class attribute": script("Meter.made = 0", "Meter.made += 1; run.log(n=Meter.made)"),
    "default argument": script(
        module="def count(seen=[]):\n    seen.append(1)\n    return len(seen)", inside="run.log(n=count())"
    ),
    "closure": script(
        module="def make():\n    n = 0\n    def count():\n        nonlocal n\n        n += 1\n        return n\n    return count",
        above="count = make()",
        inside="run.log(n=count())",
    ),
    "a new closure over a variable": script(
        "scale, shape = 1, abs",
        "scale += 1\nif epoch == 1:\n    shape = lambda x: -x * scale\nrun.log(y=shape(loss))",
    ),
    "sampler that shuffles its own list": script(
        module="class Own:\n    def __init__(self):\n        self.order = list(range(40))\n    def __iter__(self):\n        random.shuffle(self.order)\n        return iter(self.order)",
        above="other = run.loader('other', torch.arange(40), 40, sampler=Own())",
        inside="run.log(first=next(iter(other))[0])",
    ),
    "keyed by id": script(
        "sums = {id(p): 0.0 for p in model.parameters()}; later = {}",
        "sums[id(model.bias)] += loss.item(); later[id(model.weight)] = later.get(id(model.weight), 0) + 1",
        result="[sums[id(model.bias)], later[id(model.weight)]]",
    ),
    "config": script("cfg = OmegaConf.create({'tau': 1.0})", "run.log(tau=cfg.tau); cfg.tau *= 0.5"),
    "table": script(
        "import pandas; table = pandas.DataFrame(columns=['a'])",
        "table.loc[len(table)] = [loss.item()]; run.log(least=table.a.min())",
    ),
    "another loader": script("hard = run.loader('hard', torch.ones(4, 2))", "if epoch == 1:\n    train = hard"),
    "another optimizer and schedule": script(
        "plan = None",
        """
        if epoch == 1:
            optimizer = torch.optim.Adam(model.parameters())
            plan = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5 ** n)
        elif plan:
            plan.step()
        """,
    ),
    "a hook, and a later one": script(
        inside="if epoch in (1, 4):\n    model.register_forward_hook(lambda module, x, y: y * 0.5)",
        result="model(x).data",
    ),
    "frozen half way": script(inside="model.bias.requires_grad_(epoch == 0)", result="model.bias.data"),
    "swapped memory": script(
        "spare = torch.zeros(1)", "model.bias.data, spare = spare, model.bias.data", result="spare"
    ),
    "a view of the data": script(
        "data, row = torch.zeros(5, 2), None", "row = data[1] if row is None else row\nrow += 1", result="data"
    ),
    "a set of objects": script(
        "pool = {Meter()}", "next(iter(pool)).update(epoch)", result="[each.total for each in pool]"
    ),
    "zip": script(head="epoch, rate in zip(run.epochs(5), range(9))", inside="run.log(rate=rate)"),
    "zip, second": script(head="rate, epoch in zip('abcde', run.epochs(9))", inside="run.log(rate=ord(rate))"),
    "enumerate on another line": script(
        "bar = tqdm(enumerate(run.epochs(5), 3), disable=True)", "run.log(n=n)", head="n, epoch in bar"
    ),
    "enumerate around a bar": script(inside="run.log(n=n)", head="n, epoch in enumerate(tqdm(run.epochs(5)))"),
    "islice": script(head="epoch in itertools.islice(run.epochs(9), 5)"),
    "queues": script(
        "import queue; top, later = queue.PriorityQueue(), None",
        "top.put((abs(epoch - 1), epoch, loss.data)); later = later or queue.Queue(9); later.put(epoch)",
        result="[top.get()[1:], later.get(), later.qsize()]",
    ),
    "work in the background": script(
        "from concurrent.futures import ThreadPoolExecutor; from multiprocessing.pool import ThreadPool\n"
        "one, other, jobs = ThreadPoolExecutor(1), ThreadPool(1), []",
        "jobs.append((one.submit(lambda n: time.sleep(0.02) or n, epoch), other.apply_async(abs, [-epoch])))",
        result="[(a.result(), b.get()) for a, b in jobs], one.shutdown(), other.terminate()",
    ),
    "masked arrays": script(
        "table = np.ma.masked_invalid([1.0, np.nan]); labels = list(table)",
        "table += 1",
        result="[table.sum(), labels[1] is np.ma.masked]",
    ),
    "a cache of random numbers": script(
        module="@functools.cache\ndef probe():\n    return torch.randn(2)", inside="run.log(y=model(probe()))"
    ),
    "a bounded cache, with keywords": script(
        "@functools.lru_cache(3, typed=True)\ndef draw(n, *, m=0):\n    return random.random() + train.batch_size\ndraw(7)",
        "run.log(y=draw(0) + draw(epoch % 2, m=1.0) + (epoch > 3 and draw(7)))",
    ),
    "what only a cache holds": script(
        "generator(0)",
        "run.log(y=generator(0).random() + generator(1).random())",
        module="@functools.cache\ndef generator(n):\n    return random.Random(n)",
    ),
    "a cache that holds a file": script(
        module="@functools.cache\ndef opened(n):\n    return [open(os.devnull)] if n else random.random()",
        inside="run.log(y=opened(0), text=len(opened(1)[0].read()))",
    ),
    "arrays that are filled below the loop": script(
        "junk = np.random.default_rng().random(7); del junk; scores = np.empty(7)", result="scores.fill(1)"
    ),
}


@pytest.mark.parametrize("text", EXACT.values(), ids=EXACT)
def test_what_the_loop_changes_comes_back(tmp_path, monkeypatch, caplog, text):
    expected = run_script(tmp_path, text, "whole")
    monkeypatch.setenv("STOP", "2")
    assert run_script(tmp_path, text) is None
    monkeypatch.delenv("STOP")
    assert_same(run_script(tmp_path, text), expected)
    assert rows(tmp_path / "run") == rows(tmp_path / "whole") and not caplog.text


BEYOND_SAVING = {
    "rates": script("rates = itertools.cycle([1, 2])", "run.log(rate=next(rates))"),
    "numbers": script("numbers = (n for n in range(9))", "run.log(n=next(numbers))"),
    "later": script("later = None", "later = later or (n for n in range(9)); run.log(n=next(later))"),
    "job": script("from concurrent.futures import Future; job = None", "job = job or epoch > 1 and Future() or None"),
    "holder.act": script("holder = Meter()", "holder.act = os.getcwd if epoch else None", result="holder.act()"),
}


@pytest.mark.parametrize(("name", "text"), BEYOND_SAVING.items(), ids=BEYOND_SAVING)
def test_what_cannot_be_saved_is_named_at_the_first_save_and_refused(tmp_path, monkeypatch, caplog, name, text):
    monkeypatch.setenv("STOP", "2")
    run_script(tmp_path, text)
    (warning,) = caplog.messages
    before = rows(tmp_path / "run")
    with pytest.raises(RunnerError, match=f"{name} changed in the loop"):
        run_script(tmp_path, text)
    assert warning.startswith(f"{name} changed in the loop") and rows(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("head", "stop", "message"),
    [
        ("epoch in itertools.accumulate(run.epochs(5))", "2", r"accumulate\(\) around the loop"),
        ("n, epoch in enumerate(each for each in run.epochs(9) if each % 2)", "3", r"enumerate\(\) around the loop"),
    ],
    ids=["accumulate", "enumerate around a generator that filters"],
)
def test_a_wrapper_that_cannot_skip_is_refused(tmp_path, monkeypatch, head, stop, message):
    text = script(head=head)
    monkeypatch.setenv("STOP", stop)
    run_script(tmp_path, text)
    with pytest.raises(RunnerError, match=message):
        run_script(tmp_path, text)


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
    "a generator that each iteration uses up": script(inside="lines = (n for n in range(3)); print(next(lines))"),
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
    run_script(tmp_path, text)
    monkeypatch.delenv("STOP")
    run_script(tmp_path, text)
    assert not caplog.text and rows(tmp_path / "run")[-1]["step"] == 4


def test_a_checkpoint_shows_the_models_that_train_and_holds_nothing_that_is_dead_or_constant(tmp_path, caplog):
    above = "teacher, data, cache = nn.Linear(500, 500), torch.ones(10**6), []; run.ignore('cache')"
    inside = "logits = teacher(data[:500]).repeat(1000); cache.append(data + 1); print(logits.shape)"
    with caplog.at_level("INFO"):
        run_script(tmp_path, script(above, inside, result="len(cache)"))
    path = tmp_path / "run/checkpoints/latest.pt"
    assert list(torch.load(path)) == ["model", "optimizer", "_runner"] and path.stat().st_size < 100_000
    assert "Saving model (12 B), optimizer (12 B)" in caplog.text


def test_untouched_records_stay_out_of_the_checkpoint(tmp_path, monkeypatch):
    above = "records = [{'id': n, 'tags': [n]} for n in range(30_000)]"
    text = script(
        above, "records[777]['tags'].append(epoch); records.append({})", result="[len(records), records[777]]"
    )
    monkeypatch.setenv("STOP", "2")
    run_script(tmp_path, text)
    assert run_script(tmp_path, text) == [30_005, {"id": 777, "tags": [777, 0, 1, 2, 3, 4]}]
    assert (tmp_path / "run/checkpoints/latest.pt").stat().st_size < 100_000


def test_load_best_restores_the_models_and_no_plain_variable(tmp_path):
    with Run(tmp_path, checkpoint=BestAndLatest("score", "min")) as run:
        models, seen = {"nets": [torch.nn.Linear(1, 1)]}, []
        for epoch in run.epochs(4):
            models["nets"][0].bias.data.fill_(epoch), seen.append(epoch)
            run.log(score=abs(epoch - 1))
        run.load_best()
        assert (models["nets"][0].bias.item(), seen) == (1, [0, 1, 2, 3])


def test_a_script_with_no_function_resumes(project):
    code = """
        import os, torch
        from runner import Run

        with Run(os.environ["TO"]) as run:
            total, weight = 0, torch.zeros(1)
            for epoch in run.epochs(3):
                part = 0
                for i, x in run.enumerate([1, 2, 3]):
                    lines = (n for n in range(9))
                    part += x * epoch + next(lines)
                    weight += torch.rand(1)
                    if os.environ.get("STOP") == str(run.step):
                        run.stop()
                total += part
            print(total, weight.item())
    """
    project.write("plain.py", code)
    command = [sys.executable, "plain.py"]
    project.run(command=command, env={"TO": "cut", "STOP": 4})
    cut, whole = (project.run(command=command, env={"TO": to}) for to in ("cut", "whole"))
    assert cut.out == whole.out and whole.out.startswith("18 ") and not cut.err


def test_init_from_eval_and_export_serve_a_model_that_nobody_tracks(project):
    above = "ema = copy.deepcopy(model); first = [model.bias.item(), ema.bias.item()]"
    project.experiment("x", script(result="model.bias.item()"))
    project.run("+exp=x")
    source = project.only_run()
    bias = record(source)["result"]
    assert str(bias) in project.run("eval", source, "--json").out
    project.run("export", source, "-o", "weights.pt")
    assert torch.load(project.dir / "weights.pt")["bias"].item() == bias
    inside = "first = first if epoch else ema.bias.item()"
    project.experiment("y", script(above, inside, result="[first, ema.bias.item()]"))
    project.run("+exp=y", f"init_from={source}", "directory.root=next")
    assert record(project.only_run("next"))["result"] == [bias, bias]
    assert str(bias) in project.run("eval", project.only_run("next"), "--json").out


def test_a_model_made_for_each_fold_resumes_inside_its_batches(project):
    code = """
        import os, torch
        def main(run):
            scores = []
            for fold in run.epochs(3):
                model = torch.nn.Linear(2, 1)
                optimizer, data = torch.optim.Adam(model.parameters(), 0.1), torch.randn(12, 2)
                for i, x in run.enumerate(run.loader("train", data, 3, shuffle=True)):
                    optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()
                    if os.environ.get("STOP") == str(run.step):
                        run.stop()
                scores.append(model(data).sum().item())
            return scores
    """
    project.experiment("x", code)
    project.run("+exp=x", "directory.root=whole")
    for step in (1, 5, 9):
        project.run("+exp=x", env={"STOP": step}, code=75)
    assert not project.run("+exp=x").err
    assert_same_run(project.only_run(), project.only_run("whole"))


BUNDLED = {
    "digits": ["epochs=2", "++patience=3", "++accumulate=2"],
    "foo": ["epochs=2"],
    "gan": ["steps=4", "sample_every=2"],
    "char_lm": ["steps=4", "eval_every=2", "width=8", "length=8", "batch_size=4", "text=text.txt"],
    "dqn": ["steps=12", "batch_size=4", "eval_every=6", "episodes=1", "target_every=3", "width=8"],
}


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_experiment_raises_no_alarm(project, name):
    project.write("text.txt", " ".join(map(str, range(250))))
    assert not project.run(f"+exp={name}", *BUNDLED[name], "checkpoint.every_steps=3", "device=cpu").err


GATHERED = """
import os
def main(run):
    def score(pair):
        if os.environ.get("STOP") == str(run.step):
            run.stop()
        return pair[1] + epoch
    def generator(items):
        for item in items:
            yield score(item)
    for epoch in run.epochs(3):
        batches = run.enumerate(range(6))
        run.log(total={})
"""


@pytest.mark.parametrize(
    "total",
    [
        "sum(score(each) for each in batches)",
        "sum([score(each) for each in batches])",
        "sum({score(each): n for each in batches for n in 'ab'})",
        "sum(map(score, batches))",
        "sum([*generator(batches)])",
    ],
)
def test_a_loop_whose_items_are_gathered_is_run_again_from_its_start(tmp_path, monkeypatch, caplog, total):
    run_script(tmp_path, GATHERED.format(total), "whole")
    for step in ("9", "11", "14", ""):
        monkeypatch.setenv("STOP", step)
        run_script(tmp_path, GATHERED.format(total))
    assert rows(tmp_path / "run") == rows(tmp_path / "whole") and not caplog.text


def test_a_comprehension_inside_a_loop_does_not_keep_a_resume_from_skipping(tmp_path, monkeypatch, capsys):
    text = script(inside="print(epoch, [[a for a in 'ab' for b in 'c'] for c in 'd'], [1, *'a', 2])")
    monkeypatch.setenv("STOP", "2")
    run_script(tmp_path, text), capsys.readouterr()
    run_script(tmp_path, text)
    assert capsys.readouterr().out.startswith("3 ")


def test_a_gradient_into_what_a_save_has_cut_off_is_named_while_the_run_trains(tmp_path, caplog):
    inside = "total = total + probe.sum()\nif epoch == 2:\n    total.backward()"
    run_script(tmp_path, script("total, probe = 0, torch.ones(1, requires_grad=True)", inside))
    assert "total had an autograd graph" in caplog.text


def test_load_best_takes_an_average_of_the_weights_back_and_leaves_a_snapshot(tmp_path):
    class Average:
        def __init__(self, model):
            self.shadow = {name: p.data.clone() for name, p in model.named_parameters()}

    with Run(tmp_path, checkpoint=BestAndLatest("score", "min")) as run:
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD([model.weight], 0.1)
        average, in_place, snapshot = Average(model), [torch.zeros(1, 2), torch.zeros(1)], None
        for epoch in run.epochs(4):
            if epoch == 2:
                optimizer.add_param_group({"params": [model.bias]})
            model.bias.data.fill_(epoch)
            average.shadow["bias"] = model.bias.data + 10
            in_place[1] += 1
            run.log(score=abs(epoch - 1))
            snapshot = {name: each.clone() for name, each in model.state_dict().items()}
        run.load_best()
        assert [each.item() for each in (model.bias, average.shadow["bias"], in_place[1], snapshot["bias"])] == [
            1,
            11,
            2,
            3,
        ]
        assert len(optimizer.param_groups) == 2


def test_a_module_that_is_first_imported_in_the_loop_keeps_its_state(project):
    project.write(
        "counter.py",
        "import logging\nlog, CALLS = logging.getLogger(), []\ndef tick():\n    CALLS.append(1)\n    return len(CALLS)",
    )
    module = "def evaluate():\n    import counter\n    return counter.tick()"
    project.experiment("x", script("n = 0", "n = n if epoch % 2 else evaluate()", module, result="n"))
    assert "Warning: counter" not in project.run("+exp=x", env={"STOP": 0}, code=143).err
    project.run("+exp=x", env={"STOP": 2}, code=143)
    assert "result: 3" in project.run("+exp=x").out


def test_edited_code_finds_a_variable_that_has_moved_and_is_marked_if_one_is_renamed(project):
    project.experiment("x", script("seen = 0", "seen += 1; print('seen is', seen)"))
    project.run("+exp=x", env={"STOP": 0}, code=143)
    project.edit("experiments/x.py", "def main(run):", "def main(run):\n    return train(run)\ndef train(run):")
    assert "seen is 3" in project.run("+exp=x", "code=current", env={"STOP": 2}, code=143).out
    assert "inexact" not in record(project.only_run())
    for old in ("seen = 0", "seen += 1", "seen)"):
        project.edit("experiments/x.py", old, old.replace("seen", "count"))
    project.run("+exp=x", "code=current")
    assert "seen had changed in the loop" in record(project.only_run())["inexact"][0]


def test_a_library_that_is_installed_into_a_folder_of_its_own_is_not_the_projects(project, tmp_path):
    (site := tmp_path / "target" / "lib-1.dist-info").mkdir(parents=True)
    (site / "top_level.txt").write_text("lib")
    (site.parent / "lib.py").write_text("import itertools\nSERIALS = itertools.count()")
    project.experiment(
        "x", script(inside="next(lib.SERIALS)", module=f"import sys; sys.path.append({str(site.parent)!r})\nimport lib")
    )
    assert "cannot be saved" not in project.run("+exp=x", env={"STOP": 1}, code=143).err
    assert "is proved" in project.run("+exp=x").out


def test_init_from_reaches_a_copy_of_the_weights_in_a_dict(project):
    torch.save({"weight": torch.ones(1, 2), "bias": torch.full((1,), 7.0)}, project.dir / "start.pt")
    above = "shadow = {k: v.clone() for k, v in model.state_dict().items()}; sums = [torch.zeros_like(p) for p in model.parameters()]"
    project.experiment("x", script(above, result="[shadow['bias'].item(), sums[1].item()]"))
    assert "result: [7.0, 0.0]" in project.run("+exp=x", "init_from=start.pt").out


BUSY_THREAD = """
import sys, threading
samples, latest, done = [], {}, threading.Event()
def monitor():
    while not done.is_set():
        samples.append(0)
        latest[len(samples)] = 0
        time.sleep(1e-5)
"""


def test_a_thread_that_keeps_adding_to_a_list_and_a_dict_does_not_fail_a_save(project):
    above = """
        records = [{"boxes": [n]} for n in range(20_000)] + [latest, {"boxes": samples}]
        options = {"seconds": 0}
        run.ignore("options['seconds']")
        sys.setswitchinterval(1e-6)  # As if there were a million records.
        threading.Thread(target=monitor, daemon=True).start()
        seen = 0
    """
    inside = "seen += records[epoch]['boxes'][0]; options['seconds'] = len(samples)"
    project.experiment("x", script(above, inside, BUSY_THREAD, "done.set() or seen"))
    assert "result: 10" in project.run("+exp=x", "checkpoint.every_steps=2").out
    assert (project.only_run() / "checkpoints" / "latest.pt").exists()
