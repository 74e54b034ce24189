"""`compare` with a baseline and as LaTeX, and `plot`."""

import math
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy import stats
from test_results import as_json, best, command, in_empty_folder, store  # noqa: F401

BASE, BETTER, OTHER = [0.90, 0.93, 0.88, 0.91], [0.92, 0.94, 0.91, 0.935], [0.80, 0.95, 0.85]
HOSTILE = r"""[a]_b & 5% $x^2$ #1 {\input{x}} ~<|>--"'`*"""


def group(model, results, seeds=None, **fields):
    pairs = zip(seeds or range(len(results)), results, strict=True)
    return [store({"model": model, "seed": seed}, result=each, best=best(each), **fields) for seed, each in pairs]


def by_model(*words):
    return {row["params"]["model"]: row for row in as_json("compare", *words)}


def test_the_statistics_are_scipys():
    base = group("base", BASE)[2]
    group("paired", BETTER[::-1], seeds=[3, 2, 1, 0])
    group("apart", OTHER)
    group("alone", [0.99])
    group("shifted", [each + 0.01 for each in BASE])
    group("broken", [0.9, math.nan])
    found = by_model("--baseline", base)
    by_hand = {"paired": stats.ttest_rel(BETTER, BASE), "apart": stats.ttest_ind(OTHER, BASE, equal_var=False)}
    for model, result in by_hand.items():
        wanted = [*result.confidence_interval(0.975), min(2 * result.pvalue, 1)]
        assert [found[model][key] for key in ("low", "high", "p")] == pytest.approx(wanted, rel=1e-12)
    assert {model: row["test"] for model, row in found.items()} == {
        **{"base": "baseline", "paired": "paired", "apart": "Welch", "alone": "too few seeds"},
        **{"shifted": "too few seeds to show a spread", "broken": "not finite"},
    }
    assert found["alone"]["diff"] == pytest.approx(0.085) and found["alone"]["p"] is found["shifted"]["p"] is None
    assert "corrected for 2 comparisons" in command("compare", "--baseline", base.name[4:])[0]
    assert by_model("--baseline", base, "--where", "seed!=2")["base"]["test"] == "baseline"
    paused = store({"model": "late"}, status="paused")
    assert "as it is paused" in command("compare", "--baseline", paused, status=2)[1]


def test_further_metrics_and_the_mean_of_the_last_values():
    for seed in (0, 1):
        store({"model": "a", "seed": seed}, result=1, rows=[{"step": n, "loss": n + seed, "x,y": 7} for n in range(5)])
    store({"model": "b"}, result=2, rows=[{"step": 0, "x,y": 1}])
    found = by_model("--metric", "result,loss", "--reduce", "mean:2")
    assert [found[model][key] for model in "ab" for key in ("mean", "loss mean")] == [1, 4, 2, None]
    assert by_model("--metric", "loss", "--reduce", "mean:9")["a"]["mean"] == 2.5
    assert by_model("--metric", "x,y")["a"]["mean"] == 7
    assert "has a number called los." in command("compare", "--metric", "result,los", status=2)[1]


def test_latex_rounds_to_the_spread_and_marks_the_best():
    base = group("base", BASE)[0]
    group("new", BETTER)
    assert command("compare", "--latex", "--baseline", base)[0].splitlines()[2:6] == [
        r"model & $n$ & result & $\Delta$ & 95\% CI & $p$ \\",
        r"\midrule",
        r"new & 4 & $\mathbf{0.926} \pm 0.014$ & $+0.021$ & $[0.008, 0.035]$ & $0.016$ \\",
        r"base & 4 & $0.905 \pm 0.021$ & -- & baseline & -- \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_whatever_users_have_written():
    rows = [{"step": 0, "a_b%": 3e-9}]
    base = group(HOSTILE, BASE, rows=rows)[0]
    group("*é", [math.inf, 1], rows=rows)
    group("(b)", [math.nan], rows=rows)
    Path("table.tex").write_text(command("compare", "--latex", "--baseline", base, "--metric", "result,a_b%")[0])
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    done = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", document], capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode()


def drawn(*words):
    """The texts of a figure, and the points of its first curve, scaled to lie between 0 and 1."""
    command("plot", *words, "-o", "figure.svg")
    nodes = list(ElementTree.parse("figure.svg").iter())
    line = next(each for each in nodes if "stroke: #1f77b4; stroke-width: 1.3" in each.get("style", ""))
    numbers = list(map(float, re.findall(r"[\d.]+", line.get("d"))))
    x, y = ([round((n - each[0]) / (each[-1] - each[0]), 3) for n in each] for each in (numbers[::2], numbers[1::2]))
    return [each.text for each in nodes if each.tag.endswith("text")], x, y


def test_plot_draws_the_mean_against_the_step_or_a_logged_key():
    for seed, losses in enumerate([(0, 8, 10), (0, 6, 10)]):
        rows = []
        for step, (tokens, loss) in enumerate(zip((0, 1, 4), losses, strict=True)):  # Two rows at each step.
            rows += [{"step": step, "tokens": -9 * step}, {"step": step, "tokens": tokens, "loss": loss}]
        store({"model": f"_{HOSTILE}", "seed": seed}, result=1, best=best(1), rows=rows)
    store({"model": "worse"}, result=0, best=best(0), rows=[{"step": 0, "loss": 1}])
    store({"model": "weak"}, status="paused", rows=[{"step": 0, "loss": 1}])
    texts, x, y = drawn("loss")
    assert (x, y) == ([0, 0.5, 1], [0, 0.7, 1])
    assert {"epoch", "loss", f"model=_{HOSTILE}", "model=worse"} <= set(texts) and "weak" not in str(texts)
    texts, x, _ = drawn("loss", "--x", "tokens")
    assert x == [0, 0.25, 1] and "tokens" in texts
    for suffix, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        command("plot", "loss", "--log", "-o", f"figure.{suffix}")
        assert Path(f"figure.{suffix}").read_bytes().startswith(start)
    assert "Did you mean tokens?" in command("plot", "loss", "--x", "token", "-o", "a.pdf", status=2)[1]
    assert ".pdf or .svg or .png" in command("plot", "loss", "-o", "a.jpg", status=2)[1]
    command("report", "--x", "tokens")
    assert '"title":"loss","bySteps":false,"unit":"tokens"' in Path("report.html").read_text()


def test_reduce_leaves_a_key_of_the_result_alone():
    store({"model": "a"}, result={"test_acc": 0.5}, rows=[{"step": 0, "loss": 1}, {"step": 1, "loss": 2}])
    found = by_model("--metric", "loss,test_acc", "--reduce", "min")["a"]
    assert (found["mean"], found["test_acc mean"]) == (1, 0.5)
