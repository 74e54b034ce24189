"""What the report holds, read from its file. test_report_page.py opens it in a browser."""

import base64
import json
import math
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from project import ON_ONE_THREAD
from test_results import as_json, best, command, in_empty_folder, store  # noqa: F401

from runner import find_runs


def report(*options):
    command("report", "-o", "out/report.html", *options)
    return json.loads(re.search('id="data">(.*?)</script>', Path("out/report.html").read_text("utf-8"))[1])


def titles(experiment, part):
    return [chart["title"] for chart in experiment[part]["charts"]]


def curve_of(*histories):
    """The mean over seeds that logged these steps and losses."""
    for seed, history in enumerate(histories):
        store({"seed": seed}, rows=[{"step": step, "loss": loss} for step, loss in history])
    return unpacked(report())


def unpacked(data, number=0):
    length, *arrays = data["curves"][number]["mean"]
    texts = [data["arrays"][index] for index in arrays]
    *arrays, broken = (np.frombuffer(base64.b64decode(text[1:]), f"<f{text[0]}") for text in texts)
    names = ("first", "last", "mean", "low", "high", "rows", "runs")
    curve = {name: np.broadcast_to(array, length).tolist() for name, array in zip(names, arrays, strict=True)}
    return curve | {"broken": broken.tolist()}


def test_thinning_keeps_a_spike_one_row_wide():
    losses = [1.0] * 50_000
    losses[12_345], losses[40_001], losses[30_000] = 99.0, -7.0, math.nan
    curve = curve_of(enumerate(losses))
    assert len(curve["mean"]) <= 2000 and sum(curve["rows"]) == 49_999 and np.median(curve["mean"]) == 1
    for edge, step, value in (("high", 12_345, 99), ("low", 40_001, -7)):
        point = curve[edge].index(value)
        assert curve["first"][point] <= step <= curve["last"][point]
    assert curve["broken"] == [30_000]


def test_the_band_spans_the_seeds_that_reach_each_step():
    curve = curve_of([(0, 1), (1, 2), (2, 3), (3, 8)], [(0, 3), (2, 5)])
    assert (curve["first"], curve["mean"], curve["runs"]) == ([0, 1, 2, 3], [2, 3, 4, 8], [2, 2, 2, 1])
    assert (curve["low"], curve["high"]) == ([1, 2, 3, 8], [3, 4, 5, 8])


def test_a_seed_that_ends_on_nan_ends_the_mean():
    curve = curve_of([(0, 4), (1, 2), (2, 1), (3, 0.5), (4, 0.1)], [(0, 6), (1, 8), (2, math.nan)])
    assert str(curve["mean"]) == "[5.0, 5.0, nan, nan, nan]" and curve["broken"] == [2]
    assert str(curve["low"]) == "[4.0, 2.0, nan, nan, nan]"


def test_the_mean_comes_back_after_a_passing_infinity():
    curve = curve_of([(0, 4), (1, 2), (2, 1), (3, 1)], [(0, 6), (2, math.inf), (3, 3)])
    assert str(curve["mean"]) == "[5.0, nan, nan, 2.0]"


def test_rows_logged_within_one_epoch_are_all_drawn():
    curve = curve_of([(0, 4), (0, 9), (1, 2), (1, 0.1)])
    assert (curve["first"], curve["mean"]) == ([0, 0.5, 1, 1.5], [4, 9, 2, 0.1])


def test_counters_get_no_chart_and_scores_that_rise_do():
    def row(n):
        counters = {"epoch": n // 3, "tokens_seen": n * n, "n": 32 * n}
        return {
            "step": n,
            "solved": n * n,
            "val_acc": n,
            "epoch_time": 1.5 + n,
            "late": n % 2 if n else None,
        } | counters

    store(rows=map(row, range(9)), best=best(8))
    (experiment,) = report()["experiments"]
    assert titles(experiment, "learning") == ["val_acc", "solved", "epoch_time", "late"]
    assert experiment["learning"]["notes"] == ["Counters are not drawn: epoch, tokens_seen, n."]
    assert titles(report("--curve", "epoch")["experiments"][0], "learning") == ["epoch"]


@pytest.mark.slow
def test_a_hundred_noisy_runs_with_many_metrics_stay_under_10_mb():
    # Curves are thinned to fit, so more rows add nothing. benchmarks/results.py uses 100,000.
    rng, noise = random.Random(0), np.random.default_rng(0)
    for n in range(100):
        values = noise.random((600, 12)).tolist()
        rows = [{"step": step} | {f"m{k}": x for k, x in enumerate(row)} for step, row in enumerate(values)]
        store({"lr": n}, rows=rows, result=rng.random())
    assert len(titles(report()["experiments"][0], "learning")) == 12
    assert Path("out/report.html").stat().st_size < 10_000_000


@pytest.mark.slow
def test_histories_that_are_read_side_by_side_give_the_same_curves():
    def curves(padding):
        for lr in (1, 2):
            store({"lr": lr}, rows=[{"step": n, "loss": lr / (1 + n), "text": padding} for n in range(40)], result=lr)
        data = report()
        return data["curves"], data["arrays"]

    assert curves("x" * 1_000_000) == curves("")


def test_curve_and_top_choose_what_is_drawn():
    for lr in range(4):
        store({"lr": lr}, rows=[{"step": n, "loss": 1 / (1 + n), "other": 0.5} for n in range(3)], result=lr)
    (experiment,) = report("--curve", "loss", "--top", "1")["experiments"]
    (chart,) = experiment["learning"]["charts"]
    assert (chart["title"], chart["lines"]) == ("loss", [[0, 0]])
    assert "Only 1 of 4 groups" in experiment["learning"]["notes"][0]
    assert "Did you mean loss?" in command("report", "--curve", "los", status=2)[1]


def test_a_metric_or_a_key_that_only_one_experiment_has_is_no_error():
    for fold in (0, 1):
        store({"fold": fold}, rows=[{"step": 0, "f1": fold}])
    store(name="bar", result=1)
    foo, bar = report("--metric", "f1", "--over", "fold")["experiments"]
    assert [(each["mean"], each["variants"]) for each in foo["series"]] == [(0.5, ["fold=0", "fold=1"])]
    assert bar["ranking"] is None and "1 finished run with no f1" in bar["notes"][0]


def test_a_password_in_an_address_stays_out_of_the_page():
    uri = "postgresql://me:hunter2@db/runs"
    folder = store(command=["+exp=foo", f"logger.mlflow.tracking_uri={uri}"])
    (folder / "config.yaml").write_text(f"tracking_uri: {uri}")
    assert "tracking_uri: postgresql://me:<hidden>@db/runs" in report()["lines"]
    assert "hunter2" not in Path("out/report.html").read_text("utf-8")


def test_of_very_many_metrics_the_monitored_one_is_drawn_and_the_rest_are_counted():
    store(rows=[{"step": 0} | {f"class{number}": 1 for number in range(2000)} | {"val_acc": 1}], best=best(1))
    (experiment,) = report()["experiments"]
    assert titles(experiment, "learning")[0] == "val_acc" and len(titles(experiment, "learning")) == 24
    assert "1,977 more metrics" in experiment["learning"]["notes"][0]


def cells(table):
    return {column["name"]: column["cells"] for column in table}


def test_long_seeds_are_merged_stretch_by_stretch_and_a_late_nan_still_ends_the_mean():
    first, second = (
        [(n, 1 + n % 2) for n in range(60_000)],
        [(n, 3.5 if n < 30_001 else math.nan) for n in range(30_002)],
    )
    curve = curve_of(first, second)
    sound = [n for n, mean in enumerate(curve["mean"]) if not math.isnan(mean)]
    assert {curve["mean"][n] for n in sound} == {2.5} and 30_001 <= curve["last"][sound[-1]] < 30_100
    assert (curve["low"][0], curve["high"][0], curve["broken"]) == (1, 3.5, [30_001])


def test_a_run_that_was_killed_before_it_knew_its_unit_is_drawn_with_the_others():
    rows = [{"step": 38 * n, "loss": 1 / n} for n in (1, 2)]
    store({"lr": 1}, rows=rows, unit="step", step=76, result=1)
    store({"lr": 2}, rows=rows, unit="epoch", step=0, status="running")
    (chart,) = report()["experiments"][0]["learning"]["charts"]
    assert (chart["unit"], len(chart["lines"])) == ("step", 2)


def test_running_runs_are_drawn_however_many_have_finished_and_under_rules(live):
    Path("configs").mkdir()
    Path("configs/config.yaml").write_text("directory: {ignore: [workers]}")
    for lr in range(3):
        store({"lr": lr, "workers": lr}, rows=[{"step": 0, "loss": 1}], result=lr)
    live.run({"lr": 9, "workers": 0}, rows=[{"step": 0, "loss": 1}])
    data = report("--top", "1")
    assert [bool(each.get("drawn")) for each in data["experiments"][0]["series"]] == [True, False, False, True]
    assert (data["troubled"], data["underWay"]) == ([], [3])


def store_search():
    """27 trials. The learning rate decides the score at the first rung, and the largest diverges."""
    rng = random.Random(1)
    for n in range(27):
        lr, score = float(f"{10 ** (n / 6.5 - 5):.2g}"), math.nan if n == 26 else 0.5 + n / 100 + rng.random() / 1000
        rungs = [{"step": 3**r, "score": score + r / 20} for r in range(1 + (18 < n < 26) + (20 < n < 26))]
        end = {"result": score + 0.2, "best": best(score + 0.2)} if n in (24, 25) else {"status": "paused"}
        params = {
            "lr": lr,
            "width": rng.choice([16, 64, 256]),
            "checkpoint.monitor": "val_acc",
            "checkpoint.mode": "max",
        }
        rows = [{"step": each["step"], "val_acc": each["score"]} for each in rungs]
        store(params, rungs=rungs, is_trial=True, rows=rows, **end)
    store(params | {"lr": 0.07, "seed": 1}, result=0.99, best=best(0.99), rungs=[{"step": 1, "score": 0.99}])


def test_a_search_shows_its_rungs_and_which_settings_mattered():
    store_search()
    search = report()["experiments"][0]["search"]
    rungs, effects = cells(search["rungs"]), cells(search["effects"])
    assert (rungs["rung"], rungs["trials"]) == (["1/27", "1/9", "1/3", "end"], ["27", "7", "5", "2"])
    assert [each[:4] for each in rungs["best"]] == ["0.75", "0.80", "0.85", "0.95"] and rungs["failed or NaN"][0] == "1"
    assert (effects["setting"], effects["effect"]) == (["lr", "width"], ["clear", "could be chance"])
    assert effects["best at"][1] == "" and float(effects["best at"][0].partition(" to ")[0]) > 1e-3
    assert cells(report("--where", "seed=0", "--where", "lr!=0.049")["experiments"][0]["ranking"])["lr"] == ["0.07"]
    assert [len(chart["points"]) for chart in search["charts"]] == [27, 27]


@pytest.mark.parametrize("way", ["lr=0.002", "seed=null", "directory=timestamped"])
def test_the_command_of_a_run_works_from_any_folder_and_trains_no_duplicate(way, project, monkeypatch):
    project.with_subject().run(*ON_ONE_THREAD, way)
    monkeypatch.chdir(project.dir)
    data = report()
    parts = {title: data["lines"][lines[0]] for title, _, lines in data["runs"][0]["parts"]}
    cd, home, then, *program = shlex.split(parts["Command"])
    assert (cd, home, then, program[:3]) == ("cd", str(project.dir), "&&", ["python", "-m", "runner"])
    project.run(*program[3:])
    assert parts["Folder"] == str(project.only_run())
    if way == "seed=null":
        project.run(*shlex.split(as_json("show", parts["Folder"])["command"])[3:])
        assert len(project.runs()) == 2 and [group["n"] for group in as_json("compare")] == [1]


def test_a_report_that_cannot_be_written_says_why():
    assert "No runs in runs" in command("report", status=2)[1]
    record = store() / "run.json"
    assert ".html" in command("report", "-o", record, status=2)[1]
    assert "cannot be written" in command("report", "-o", record / "a.html", status=2)[1]


def test_without_plotly_the_report_gives_the_install_command():
    script = "import sys, runner.cli; sys.modules['plotly'] = None; sys.exit(runner.cli.main(['report']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'exact-runner[report]'" in done.stderr


@pytest.mark.slow
def test_a_real_sweep_is_listed_ranked_reproduced_and_reported():
    import torch

    def train(*words):
        subprocess.run([sys.executable, "-m", "runner", *words], check=True, capture_output=True)

    train("-m", "+exp=foo", "lr=1e-4,1e-2", "seed=0,1", "epochs=2", "device.threads=1")
    runs = {(run.config["lr"], run.config["seed"]): run for run in find_runs()}
    assert [row["status"] for row in as_json("ls")] == ["finished"] * 4
    assert command("ls")[0].splitlines()[0].split()[5:8] == ["lr", "seed", "progress"]
    first, second = as_json("compare")
    assert (first["lr"], first["n"], first["mode"], second["lr"]) == (0.01, 2, "max", 0.0001)
    assert first["mean"] == pytest.approx((runs[0.01, 0].result + runs[0.01, 1].result) / 2)

    run = runs[0.01, 1]
    assert run.result == max(row["val_acc"] for row in run.metrics)
    difference = as_json("show", run.id[:8], runs[0.01, 0].dir)
    assert (difference["config"], difference["code"]) == ({"seed": {"a": 1, "b": 0}}, {})
    train(*shlex.split(as_json("show", run.dir)["command"])[3:], "directory.root=again")
    (again,) = find_runs("again")
    assert again.id == run.id
    weights = [torch.load(each.checkpoints["latest"])["model"] for each in (run, again)]
    assert all(torch.equal(weights[0][key], weights[1][key]) for key in weights[0])

    (experiment,) = report()["experiments"]
    assert titles(experiment, "learning")[:2] == ["val_acc", "loss"]
    assert titles(experiment, "parameters") == ["result against lr"]
