"""The report in headless Chromium, used with the mouse and the keys."""

import base64
import io
import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from pages import PHONE, Chart, column, expect, is_whole, needs_chromium, pick
from test_report import store_search
from test_results import best, command, in_empty_folder, store  # noqa: F401

from runner import Histogram, Image, Run

pytestmark = needs_chromium
slow = pytest.mark.slow

MARKUP = "</script><!--<img src=x onerror='window.hit=1'><a href='x'><b>%{y}</b></a>&amp;$\\x$語\x1b"
SHOWN = MARKUP.replace("\x1b", r"\x1b")
ADAMW, SGD, WILD = "optimizer=adamw lr=0.01", "optimizer=sgd lr=0.01", "optimizer=sgd lr=10.0"


def accuracy(top, seed, step):
    return top - 0.01 / (1 + step) + seed / 2048


@pytest.fixture
def sweep():
    """Two settings near 0.98, and a long one at 0.13 with a seed that turns NaN at step 5."""
    for (option, lr, top, steps), seed in itertools.product(
        [("adamw", 0.01, 0.985, 10), ("sgd", 0.01, 0.98, 10), ("sgd", 10.0, 0.13, 400)], (0, 1)
    ):
        wild = lr > 1
        rows = [{"step": n, "val_acc": accuracy(top, seed, n), "epoch": n // 2} for n in range(steps)]
        for n, row in enumerate(rows):
            row["loss"] = math.nan if wild and seed and n >= 5 else (1 + n % 2) / (2 + n)
        params = {"optimizer._target_": f"torch.optim.{option}", f"optimizer.of_{option}": 0.9, "lr": lr, "seed": seed}
        words = ["+exp=foo", f"optimizer={option}", f"lr={lr}", f"seed={seed}"]
        marks = {"nonfinite": {"step": 5, "name": "loss"}} if wild and seed else {}
        score = rows[-1]["val_acc"]
        folder = store(params | {"width": 8}, rows=rows, result=score, best=best(score), command=words, **marks)
        (folder / "system.jsonl").write_text('{"step": 9, "time": 5, "memory": 1e9, "gpu_memory": null}\n')


@slow
def test_hover_gives_exact_values_and_the_axes_follow_what_is_picked(sweep, open_report):
    page = open_report()
    chart = Chart(page, "val_acc")
    assert page.locator("h4").all_inner_texts() == ["val_acc", "loss", "result against optimizer", "result against lr"]
    assert chart.range("x")[1] >= 399 and chart.range("y")[0] < 0.13

    pick(page, ADAMW)
    page.get_by_role("checkbox", name=f"Pick {SGD}").check()
    assert chart.lines().keys() == {ADAMW, SGD}
    assert chart.range("x")[1] < 10 and chart.range("y")[0] > 0.96
    assert Chart(page, "result against optimizer").range("y")[0] > 0.96
    mean = (accuracy(0.98, 0, 4) + accuracy(0.98, 1, 4)) / 2
    expect(chart.hover(4, mean)).to_contain_text(f"{SGD}epoch 4: {mean!r}mean of 2 runs")

    page.get_by_label("Show").select_option(label="seed=1")
    assert chart.lines().keys() == {f"{ADAMW} seed=1", f"{SGD} seed=1"}
    value = accuracy(0.985, 1, 7)
    expect(chart.hover(7, value)).to_have_text(f"{ADAMW} seed=1epoch 7: {value!r}")
    value = accuracy(0.98, 1, 9)
    expect(Chart(page, "result against optimizer").hover(1, value)).to_have_text(f"{SGD} seed=1{value!r}")

    page.get_by_label("Show").select_option(label="Every run")
    page.get_by_role("button", name="Show all").click()
    assert len(chart.lines()) == 6 and chart.range("x")[1] >= 399


@slow
def test_zoom_log_scale_and_smoothing(sweep, open_report):
    page = open_report()
    chart = Chart(page, "loss")
    pick(page, ADAMW)
    whole = chart.range("x")
    chart.drag((2, 0.6), (6, 0.2))
    expect(chart.figure.get_by_role("button", name="Reset zoom")).to_be_visible()
    assert chart.range("x") == pytest.approx([2, 6], abs=0.1)
    assert chart.range("y") == pytest.approx([0.2, 0.6], abs=0.02)

    raw = chart.lines()[ADAMW]
    page.get_by_label("Smoothing").click()
    smooth = chart.lines()[ADAMW]
    assert smooth[0] == raw[0] and np.abs(np.diff(smooth)).sum() < np.abs(np.diff(raw)).sum() / 2
    assert chart.range("x") == pytest.approx([2, 6], abs=0.1)
    expect(chart.hover(3, smooth[3])).to_contain_text(f"epoch 3: 0.4mean of 2 runssmoothed: {smooth[3]:.6g}")

    chart.click("Reset zoom")
    assert chart.range("x") == whole
    chart.click("log y")
    assert chart.range("y") == pytest.approx(np.log10([min(smooth), max(smooth)]), abs=0.1)
    chart.click("log x")
    assert chart.range("x") == pytest.approx([0, math.log10(9)], abs=0.1)
    chart.click("Enlarge")
    page.wait_for_timeout(100)
    assert chart.pixel(9, 0.3)[0] - chart.pixel(1, 0.3)[0] > 1000


@slow
def test_a_seed_that_turns_nan_ends_its_groups_curve_and_marks_it(sweep, open_report):
    page = open_report()
    chart = Chart(page, "loss")
    assert [math.isnan(value) for value in chart.lines()[WILD]] == [False] * 5 + [True] * 395
    pick(page, WILD)
    expect(chart.hover(5, None)).to_have_text(f"{WILD}epoch 5: NaN or infinite")
    assert [text.endswith("!") for text in column(page, "ranking", "mean").all_inner_texts()] == [False, False, True]
    expect(column(page, "trouble", "why")).to_have_text("Not finite: loss at step 5")


@slow
def test_failed_runs_are_at_the_top_and_a_row_opens_to_the_cause_and_the_commands(sweep, open_report):
    error = {"type": "ValueError", "message": "no data", "traceback": 'File "a.py", line 3\nValueError: no data'}
    store({"lr": 2}, status="stopped", stopped_by="SIGTERM")
    store({"lr": 4}, result=0.1, inexact=["meter.total is not tracked."])
    failed = store({"lr": 3}, status="failed", error=error, command=["+exp=foo", "lr=3", "note=a b"])
    page = open_report(permissions=["clipboard-read", "clipboard-write"])
    reasons = column(page, "trouble", "why")
    assert reasons.all_inner_texts()[::3] == ["ValueError: no data", "Stopped by SIGTERM"]
    assert reasons.last.bounding_box()["y"] < 300

    reasons.first.click()
    expect(page.locator("[data-part=Error]")).to_contain_text('File "a.py", line 3')
    expect(page.locator("[data-part=Folder] code")).to_have_text(str(failed.absolute()))
    expect(page.locator("[data-part=Config]")).to_contain_text("lr: 3")
    page.get_by_role("button", name="Copy the command").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == f"cd {Path.cwd()} && python -m runner +exp=foo lr=3 'note=a b'"
    reasons.first.click()
    expect(page.locator(".details")).to_have_count(0)

    reasons.filter(has_text="Not exact").click()
    expect(page.locator("[data-part='Not exact']")).to_have_text("meter.total is not tracked.")
    column(page, "ranking", "mean").first.click()
    page.locator("summary", has_text="seed=1").click()
    expect(page.locator(".ranking [data-part=Command] code").last).to_contain_text(f"{ADAMW} seed=1")


@slow
def test_each_experiment_has_its_own_ranking_and_charts_with_those_of_its_gpu(open_report):
    for lr in (1, 2):
        store({"lr": lr, "width": 8}, rows=[{"step": n, "loss": 0.5} for n in range(3)], result=lr, best=best(lr))
    folder = store({"width": 9}, name="bar", rows=[{"step": 0, "ppl": 9.5}], result=9.5)
    samples = [{"step": n, "gpu_utilization": 90 + n, "gpu_memory": n * 2**30, "data_wait": 0} for n in range(1, 5)]
    (folder / "system.jsonl").write_text("".join(json.dumps(row) + "\n" for row in samples))
    page = open_report()
    foo, bar = page.locator("article").all()
    assert foo.locator("h2, h4").all_inner_texts() == ["foo", "loss", "result against lr"]
    assert bar.locator("h2, h4").all_inner_texts() == ["bar", "ppl", "GPU, %", "GPU memory, MiB"]
    assert column(page, "ranking", "#").all_inner_texts() == ["1", "2", "1"]
    page.get_by_role("link", name="bar").click()
    expect(bar.locator("h2")).to_be_in_viewport()
    expect(Chart(page, "GPU, %").hover(2, 92)).to_have_text("barepoch 2: 92")
    expect(Chart(page, "GPU memory, MiB").hover(3, 3072)).to_have_text("barepoch 3: 3072")


@slow
def test_hashes_sort_as_text_and_dict_results_by_their_score(open_report):
    for start, lr, score in (("9e000001", 0.1, 9.0), ("10000000", 1e-05, -2.0), ("0a000000", 0.01, 10.0)):
        store({"lr": lr}, id=start * 8, result={"n": -score, "val_acc": score}, best=best(score))
    store({"lr": 1.0}, id="20000000" * 8, status="failed")
    page = open_report()

    def after_clicking(name):
        page.locator("table.runs").get_by_role("button", name=name, exact=True).click()
        return [text[:2] for text in column(page, "runs", "run").all_inner_texts()]

    assert after_clicking("run") == ["0a", "10", "20", "9e"]
    assert after_clicking("result") == ["10", "9e", "0a", "20"]
    assert after_clicking("result") == ["0a", "9e", "10", "20"]
    assert after_clicking("lr") == ["10", "0a", "9e", "20"]


@slow
def test_the_keys_alone_sort_open_pick_read_and_zoom(sweep, open_report):
    page = open_report()

    def tab_to(target):
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(page.locator(".trouble .opener"))
    page.keyboard.press("Enter")
    expect(page.locator("[data-part=Folder]")).to_be_visible()
    tab_to(page.locator(".ranking").get_by_role("button", name="mean"))
    page.keyboard.press("Enter")
    assert column(page, "ranking", "#").all_inner_texts() == ["3", "2", "1"]
    tab_to(page.get_by_role("checkbox", name=f"Pick {SGD}"))
    page.keyboard.press("Space")
    chart = Chart(page, "val_acc")
    tab_to(chart.area)
    assert chart.lines().keys() == {SGD}
    for key in ("Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(chart.tip).to_contain_text(f"{SGD}epoch 2: 0.9769")
    page.keyboard.press("+")
    assert chart.range("x") == pytest.approx([1, 5.5])
    page.keyboard.press("0")
    assert chart.range("x") == [0, 9]


@slow
def test_on_a_dark_phone_the_setting_and_the_score_are_in_view(sweep, open_report):
    page = open_report(color_scheme="dark", **PHONE)
    column(page, "ranking", "mean").first.tap()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for table, names in (("ranking", "mean std n setting"), ("runs", "result setting"), ("trouble", "status why")):
        assert [name for name in names.split() if not is_whole(column(page, table, name).first)] == []
    expect(column(page, "ranking", "setting").first).to_have_text(ADAMW)
    chart = Chart(page, "val_acc")
    page.touchscreen.tap(*chart.pixel(200, 0.13))
    page.wait_for_timeout(700)
    expect(chart.tip).to_be_visible(timeout=1)
    expect(chart.tip).to_contain_text(WILD)
    assert is_whole(chart.tip)
    chart.figure.locator("h4").tap()
    expect(chart.tip).to_be_hidden()

    def shades():
        chart.range("x")
        pixels = np.array(PIL.Image.open(io.BytesIO(chart.figure.screenshot())).convert("L"))
        fill = chart.figure.locator(".xtick text").first.evaluate("text => getComputedStyle(text).fill")
        return np.median(pixels), int(re.search(r"\d+", fill)[0])

    paper, ink = shades()
    assert paper < 50 and ink > 150
    page.emulate_media(color_scheme="light")
    page.wait_for_timeout(200)
    paper, ink = shades()
    assert paper > 240 and ink < 100


@slow
@pytest.mark.parametrize("screen", [{"width": 1280}, PHONE], ids=["1280", "390"])
def test_what_a_crowded_page_shows(screen, live, open_report):
    for lr in (10, 2, 1e-05, 0.01, 0.5, 3, 4, 5, 6, 7, 8, 9):
        store({"lr": lr}, rows=[{"step": n, "loss": 3 * 0.4**n} for n in range(1, 9)], result=lr, best=best(lr))
    store({"lr": 11}, result=math.nan)
    store({"lr": 12}, status="stopped", rows=[{"step": n, "loss": 1 / n} for n in range(1, 901)])
    for n in range(5):
        store({"lr": 20 + n}, status="failed", error={"type": "ValueError", "message": "no_such_file/" * 12 + "end"})
    live.run({"lr": 13}, rows=[{"step": 1, "loss": 0.75}], pace={"seconds_left": 300})
    page, is_phone = open_report(**screen), screen is PHONE

    troubled = page.locator(".troubled")
    expect(troubled.get_by_text("2 more rows not shown.")).to_be_visible()
    troubled.get_by_role("button", name="Show all 7").click()
    assert all(map(is_whole, column(page, "trouble", "why").all())) and "lr=13" not in troubled.inner_text()
    for name, text in (("setting", "lr=13"), ("left", "5m"), ("latest", "loss=0.75")):
        expect(column(page, "progress", name)).to_have_text(text)
        assert is_whole(column(page, "progress", name))
    diverged = troubled.get_by_text("finished, not finite")
    red, green, _ = map(int, re.findall(r"\d+", diverged.evaluate("cell => getComputedStyle(cell).color")))
    assert diverged.is_visible() and red > 2 * green

    expect(page.locator(".listed").get_by_text("10 more rows not shown.")).to_be_visible()
    page.locator("table.runs").get_by_role("button", name="setting" if is_phone else "lr", exact=True).click()
    shown = column(page, "runs", "setting" if is_phone else "lr").all_inner_texts()
    assert [float(text.removeprefix("lr=")) for text in shown] == [1e-05, 0.01, 0.5, 2, 3, 4, 5, 6, 7, 8]

    chart = Chart(page, "loss")
    assert chart.range("x")[1] < 10
    expect(chart.figure.get_by_text("1 unfinished run goes on to epoch 900.")).to_be_visible()
    pick(page, "stopped: lr=12")
    assert chart.range("x")[1] >= 900
    chart.click("log x")
    for axis in "xy":
        boxes = [box for _, box in chart.labels(axis)]
        low, high = ("left", "right") if axis == "x" else ("top", "bottom")
        assert len(boxes) > 2 and all(
            a[high] <= b[low] or b[high] <= a[low] for a, b in itertools.combinations(boxes, 2)
        )
    assert page.evaluate("document.documentElement.scrollWidth") == screen["width"]


@slow
def test_a_search_is_whole_on_a_phone(open_report):
    store_search()
    page = open_report(**PHONE)
    expect(column(page, "rungs", "trials")).to_have_text(["27", "7", "5", "2"])
    assert is_whole(column(page, "rungs", "median").first) and is_whole(column(page, "effects", "best at").first)
    chart = Chart(page, "best val_acc at 1/27 against lr")
    page.touchscreen.tap(*chart.pixel(1e-5, 0.5))
    expect(chart.tip).to_be_visible()
    expect(chart.tip).to_contain_text("lr=1e-05")


def logged_media(folder, name="samples"):
    with Run(Path("scratch"), device="cpu") as run:
        for step in run.steps(3):
            run.log(**{name: Image(torch.full((4, 4), step / 2)), "weights": Histogram([0, 1, *[1] * step], bins=2)})
    for part in ("media", "metrics.jsonl"):
        Path("scratch", part).replace(folder / part)


@slow
def test_a_slider_moves_images_and_histograms_over_the_steps(open_report):
    logged_media(folder := store(result=1))
    next(folder.glob("media/samples/1-*")).write_bytes(b"torn")
    page = open_report()

    def shade():
        source = page.locator(".tiles img").get_attribute("src")
        return PIL.Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).getpixel((0, 0))

    assert shade() == 255
    page.get_by_label("Step of samples").click(position={"x": 2, "y": 8})
    assert shade() == 0
    expect(page.locator(".tiles p")).to_contain_text("epoch 0")
    expect(page.locator(".media > p")).to_contain_text("5 of the 6")
    chart = Chart(page, "weights")
    expect(chart.hover(0.75, 0.5)).to_contain_text("epoch 23 from 0.5 to 1")
    page.get_by_label("Step of weights").press("ArrowLeft")
    expect(chart.hover(0.7, 0.6)).to_contain_text("epoch 12 from 0.5 to 1")


def test_users_text_stays_text_in_tables_charts_tooltips_and_tags(open_report):
    for value, score in ((MARKUP, 1.0), ("<b>x</b>", 2.0)):
        rows = [{"step": n, MARKUP: score + n / 4} for n in range(3)]
        folder = store({MARKUP: value}, name=MARKUP, rows=rows, result=score, unit=MARKUP, command=[MARKUP])
    command("tag", folder, MARKUP[:-1], "--note", MARKUP)
    error = {"type": MARKUP, "message": MARKUP}
    logged_media(store(name=MARKUP, status="failed", error=error, inexact=[MARKUP]), f"a{MARKUP}")
    page = open_report()
    assert page.title() == page.locator("h1").inner_text() == SHOWN
    assert column(page, "runs", "tags").nth(1).inner_text() == MARKUP[:-1]
    for opener in page.locator(".trouble .opener, .ranking .opener").all():
        opener.click()
    expect(page.locator("[data-part=Note]")).to_have_text(SHOWN)

    chart = Chart(page, SHOWN)
    expect(chart.hover(1, 1.25)).to_have_text(f"{SHOWN}={SHOWN}{SHOWN} 1: 1.25")
    assert chart.figure.locator(".xtitle").text_content() == SHOWN
    chart = Chart(page, f"result against {SHOWN}")
    expect(chart.hover(1, 2)).to_have_text(f"{SHOWN}=<b>x</b>2")
    assert chart.figure.locator(".xtick").last.text_content() == "<b>x</b>"
    assert page.locator("a, img:not([src^='data:image/png'])").count() == 0 and page.evaluate("window.hit") is None


@slow
def test_odd_values_still_give_a_page(open_report):
    values = [1e308, -1e308, 10**400, math.inf, None, [1], True, 0]
    store({"a": [1], "b": 0}, rows=[{"step": n, "x": x} for n, x in enumerate(values)], result=math.inf)
    store({"a": None, "b": math.inf}, rows=[{"step": 0, "x": 1e-320, "y": math.nan}, {"x": 1}], result=1e308)
    store(name="bar", status="stopped", rows=[{"step": 0, "z": 1}])
    page = open_report()
    titles = page.locator("h4").all_inner_texts()
    assert titles == ["x", "y", "result against a", "result against b", "z"]
    assert all(np.isfinite(Chart(page, title).range("x")).all() for title in titles)
    expect(page.locator("article").last).to_contain_text("Left out 1 unfinished run")
