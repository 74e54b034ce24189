"""The HTML report, read as a file and opened in headless Chromium."""

import contextlib
import itertools
import json
import math
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_results import as_json, best, command, in_empty_folder, store  # noqa: F401

from runner import find_runs
from runner.results.report.curves import read_curves

ATTACK = "</svg></title><img src=x onerror='window.hit=1'><script>window.hit=1</script>$\\x$語\x1b"


def report(*options):
    command("report", "-o", "out/report.html", *options)
    return Path("out/report.html").read_text()


def curve_of(*histories):
    folders = [
        store({"seed": seed}, rows=[{"step": step, "loss": loss} for step, loss in history])
        for seed, history in enumerate(histories)
    ]
    return read_curves([folder / "metrics.jsonl" for folder in folders])["loss"]


@contextlib.contextmanager
def browser(page):
    """Opens a page, and gives a function that evaluates JavaScript in it, and the browser's events."""
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1280,900"
    words = [*flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={Path.cwd()}/profile"]
    words += ["--no-sandbox"] if os.geteuid() == 0 else []
    # The DevTools protocol reads descriptor 3 and writes descriptor 4.
    start = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *words]
    events, serials = [], itertools.count(1)
    with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def receive():
            message = bytearray()
            while (byte := process.stdout.read(1)) != b"\0":
                assert byte, "Chromium ended"
                message += byte
            events.append(json.loads(message))
            return events[-1]

        def call(method, session=None, **params):
            message = {"id": next(serials), "method": method, "params": params}
            process.stdin.write(json.dumps(message | ({"sessionId": session} if session else {})).encode() + b"\0")
            process.stdin.flush()
            while (reply := receive()).get("id") != message["id"]:
                pass
            return reply["result"]

        try:
            target = call("Target.createTarget", url="about:blank")["targetId"]
            session = call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
            for domain in ("Page", "Network", "Log", "Runtime"):
                call(f"{domain}.enable", session)
            call("Page.navigate", session, url=page.absolute().as_uri())

            def evaluate(code):
                reply = call("Runtime.evaluate", session, expression=code, returnByValue=True)
                assert "exceptionDetails" not in reply, reply
                return reply["result"].get("value")

            while not evaluate("location.protocol == 'file:' && document.readyState == 'complete'"):
                receive()
            yield evaluate, events
            call("Browser.close")
        except BaseException:
            process.kill()
            raise


@pytest.fixture
def sweep():
    for (lr, score), seed in itertools.product({1e-05: 9.0, 0.01: 10.0, 0.1: -2.0}.items(), (0, 1)):
        rows = [{"step": n, "loss": 1 / (1 + n + seed), ATTACK: n, "text": "words"} for n in range(4)]
        params = {"lr": lr, "seed": seed, f"key{ATTACK}": ATTACK if lr == 0.1 else "plain"}
        folder = store(params, name=ATTACK, rows=rows, result=score + seed, best=best(score + seed))
        (folder / "system.jsonl").write_text('{"step": 1, "time": 5, "memory": 1e9, "gpu_memory": null}\n')
    store({"lr": 1.0}, name=ATTACK, status="failed", rows=[{"step": 0, "loss": math.nan}])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_works_offline_in_a_browser_and_runs_none_of_the_users_text(sweep):
    report()
    with browser(Path("out/report.html")) as (evaluate, events):

        def texts(selector):
            return evaluate(f"Array.from(document.querySelectorAll('{selector}'), each => each.textContent)")

        def click(selector):
            evaluate(f"document.querySelector('{selector}').click()")

        shown = ATTACK.replace("\x1b", r"\x1b")
        assert texts("h1") == [shown] and texts("img") == [] and len(texts("script")) == 1
        assert evaluate("window.hit") is None
        assert texts("h2") == ["Ranking", "Learning curves", "Parameters", "Resource use", "Runs"]
        assert texts("figcaption") == [
            *("loss", shown, "result against lr", f"result against key{shown}", "Memory, MiB")
        ]
        assert evaluate("Array.from(document.querySelectorAll('svg')).every(svg => svg.clientWidth > 300)")
        assert evaluate("document.documentElement.scrollWidth <= innerWidth")

        headers = texts("#ranking th")
        lr, mean = (f":nth-child({headers.index(name) + 1})" for name in ("lr", "mean"))
        assert texts(f"#ranking td{mean}") == ["10.5", "9.5", "-1.5"]
        click(f"#ranking th{mean}")
        assert texts(f"#ranking td{mean}") == ["-1.5", "9.5", "10.5"]
        click(f"#ranking th{lr}")
        click(f"#ranking th{lr}")
        assert texts(f"#ranking td{lr}") == ["0.1", "0.01", "1e-05"]

        click("#ranking tbody tr")
        lit = "Array.from(document.querySelectorAll('figure:first-child g[data-series]'))"
        lit += ".filter(g => getComputedStyle(g).opacity == 1).map(g => g.dataset.series)"
        assert set(evaluate(lit)) == {"2"}

        methods = [event.get("method") for event in events]
        assert methods.count("Network.requestWillBeSent") == 1
        assert not {"Runtime.exceptionThrown", "Log.entryAdded"} & set(methods)


def test_thinning_keeps_a_spike_one_row_wide():
    losses = [1.0] * 50_000
    losses[12_345], losses[40_001], losses[30_000] = 99.0, -7.0, math.nan
    curve = curve_of(enumerate(losses))
    for thin in (curve, curve.thinned(10)):
        assert (dict(thin.high.T)[12_345], dict(thin.low.T)[40_001]) == (99.0, -7.0)
        assert thin.has_band and max(line.shape[1] for line in (thin.mean, thin.low, thin.high)) <= 302
        assert np.median(thin.mean[1]) == 1.0
        assert thin.broken.tolist() == [30_000]


def test_the_band_spans_the_seeds_that_reach_each_step():
    curve = curve_of([(0, 1), (1, 2), (2, 3), (3, 8)], [(0, 3), (2, 5)])
    assert np.array_equal(curve.mean, [[0, 1, 2, 3], [2, 3, 4, 8]])
    assert (curve.low[1].tolist(), curve.high[1].tolist()) == ([1, 2, 3, 8], [3, 4, 5, 8])


def test_rows_logged_within_one_epoch_are_all_drawn():
    curve = curve_of([(0, 4), (0, 9), (1, 2), (1, 1)])
    assert np.array_equal(curve.mean, [[0, 0.5, 1, 1.5], [4, 9, 2, 1]])


@pytest.mark.slow
def test_a_hundred_noisy_runs_with_many_metrics_stay_under_10_mb():
    # Past 300 rows a curve is thinned, so more rows add nothing. benchmarks/results.py uses 100,000.
    rng = random.Random(0)
    rows = [{"step": n} | {f"m{k}": round(rng.random(), 3) for k in range(12)} for n in range(600)]
    history = (store(rows=rows, folder="template") / "metrics.jsonl").read_bytes()
    for n in range(100):
        (store({"lr": n}, result=n) / "metrics.jsonl").write_bytes(history)
    page = report()
    assert page.count("<svg") == 13 and len(page.encode()) < 10_000_000


def test_odd_values_and_unfinished_runs_still_give_a_page():
    values = [1e308, -1e308, 10**400, math.inf, None, [1], True, 0]
    store({"a": [1], "b": 0}, rows=[{"step": n, "x": x} for n, x in enumerate(values)], result=math.inf)
    store({"a": None, "b": math.inf}, rows=[{"step": 0, "x": 1e-320, "y": math.nan}, {"x": 1}], result=1e308)
    store(name="bar", status="stopped", rows=[{"step": 0, "z": 1}])
    assert re.findall("<figcaption>(.*?)<", report()) == [
        "x",
        "y",
        "z",
        "result against a",
        "result against b",
    ]
    page = report("--where", "name=bar")
    assert "Left out 1 unfinished run" in page and page.count("<svg") == 1


def test_curve_and_top_choose_what_is_drawn(sweep):
    page = report("--curve", "loss", "--top", "1")
    learning = page[page.index("Learning curves") : page.index("<h2>Parameters")]
    assert learning.count("<svg") == 1 and set(re.findall(r'data-series="(\d+)"', learning)) == {"0"}
    assert "Only the first 1 of 4 groups" in learning
    assert "Did you mean loss?" in command("report", "--curve", "los", status=2)[1]


def test_a_report_that_cannot_be_written_says_why():
    assert "No runs in runs" in command("report", status=2)[1]
    record = store() / "run.json"
    assert ".html" in command("report", "-o", record, status=2)[1]
    assert "cannot be written" in command("report", "-o", record / "a.html", status=2)[1]


def test_without_matplotlib_the_report_gives_the_install_command():
    script = "import sys, runner.cli; sys.modules['matplotlib'] = None; sys.exit(runner.cli.main(['report']))"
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
    assert command("ls")[0].splitlines()[0].split()[-3:] == ["size", "lr", "seed"]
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

    captions = re.findall("<figcaption>(.*?)<", report())
    assert captions[:3] == ["val_acc", "loss", "result against lr"] and "Memory, MiB" in captions


def test_a_run_that_is_not_exact_is_marked_and_its_reasons_stay_text():
    store({"seed": 0}, result=1.0)
    assert "Not exact" not in report()
    store({"seed": 1}, result=2.0, inexact=["meter.total is not tracked.", ATTACK])
    page = report()
    assert page.count('data-status="finished">finished*<') == 1 and "meter.total is not tracked." in page
    assert "&lt;img src=x" in page and "<img" not in page


def test_of_very_many_metrics_the_monitored_one_is_drawn_and_the_rest_are_counted():
    store(rows=[{"step": 0} | {f"class{number}": 1 for number in range(2000)} | {"val_acc": 1}], best=best(1))
    page = report()
    assert "<figcaption>val_acc<" in page and page.count("<figure>") == 24 and "1,977 more metrics" in page
