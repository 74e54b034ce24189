"""The served page in headless Chromium, while its runs go on."""

import time

import pytest
from live_runs import log
from pages import PHONE, Chart, column, expect, is_whole, needs_chromium, pick
from project import wait_for
from test_results import best, in_empty_folder, store  # noqa: F401
from test_served import Server

pytestmark = [needs_chromium, pytest.mark.slow]


@pytest.mark.parametrize("screen", [{"width": 1280}, PHONE], ids=["1280", "390"])
def test_new_rows_appear_and_the_reader_keeps_zoom_ticks_order_and_place(screen, live, open_report):
    server = Server(live.start)
    page = open_report(server.address, **screen)
    expect(page.locator("h1")).to_have_text("No runs yet")
    rows = [{"step": n, "loss": 1 - n / 10} for n in range(9)]
    for lr in range(1, 13):
        store({"lr": lr, "seed": 1}, rows=rows, result=lr, best=best(lr))
    folder = live.run({"lr": 1}, rows=rows)
    pick(page, name := "running: lr=1 seed=0")
    chart = Chart(page, "loss")
    assert chart.lines().keys() == {name}

    began = time.monotonic()
    log(folder, {"step": 9, "loss": 0.125})
    expect(column(page, "progress", "latest")).to_have_text("loss=0.125")
    wait_for(lambda: chart.lines()[name][-1] == 0.125)
    assert time.monotonic() - began < 3 and is_whole(column(page, "progress", "latest"))

    page.locator("table.runs").get_by_role("button", name="result").click()
    column(page, "runs", "result").first.click()
    chart.area.press("+")
    zoomed = chart.range("x"), chart.range("y")
    if screen is not PHONE:
        chart.drag((3, 0.7), (6, 0.4))
        expect(chart.hover(4, 0.6)).to_be_visible()
        zoomed = chart.range("x"), chart.range("y")
        assert zoomed[0] == pytest.approx([3, 6], abs=0.1)
    log(folder, {"step": 10, "loss": 0.0625})
    wait_for(lambda: chart.lines()[name][-1] == 0.0625)
    assert chart.tip.is_visible() == (screen is not PHONE)

    top = chart.area.bounding_box()["y"]
    store({"lr": 20}, status="failed")
    live.end(folder, status="finished", result=1, best=best(1))
    expect(page.locator(".troubled")).to_be_attached()
    expect(page.locator(".under-way")).to_have_count(0)
    assert chart.area.bounding_box()["y"] == pytest.approx(top, abs=2)
    assert chart.lines().keys() == {"lr=1"} and (chart.range("x"), chart.range("y")) == zoomed
    expect(page.get_by_role("checkbox", name="Pick lr=1", exact=True)).to_be_checked()
    assert column(page, "runs", "result").all_inner_texts()[:3] == ["1", "1", "2"]
    expect(page.locator(".runs [data-part=Folder]")).to_be_visible()

    server.process.kill()
    expect(page.get_by_text("No answer from the server since")).to_be_visible()
