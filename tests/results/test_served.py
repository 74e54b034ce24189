"""What `report --serve` answers, and to whom. test_served_page.py opens it in a browser."""

import http.client
import json
import math
import os
import random
import re
import signal
import socket
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
import pytest
from live_runs import bytes_read, lengthen, log
from project import wait_for
from test_report import report, unpacked
from test_results import best, command, in_empty_folder, store  # noqa: F401


class Server:
    def __init__(self, start, *words):
        self.process = start("report", "--serve", *words)
        wait_for(lambda: "Ctrl-C" in self.process.text() or self.process.poll() is not None)
        found = re.search(r"(http://127.0.0.1:(\d+)(/\S+/))\n", self.process.text())
        assert found, self.process.text()
        self.address, self.port, self.path = found[1], int(found[2]), found[3]
        self.data = {"version": 0, "arrays": []}

    def ask(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def update(self):
        """As the page does."""
        status, self.body = self.ask(f"{self.path}after/{self.data['version']}")
        if status == 200:
            data, had = json.loads(self.body), self.data["arrays"]
            self.data = data | {"arrays": [had[each] if type(each) is int else each for each in data["arrays"]]}
        return self.data

    def reaches(self, step):
        """The first chart's first curve, once it has."""
        wait_for(lambda: self.update()["curves"] and unpacked(self.data)["last"][-1] == step, 60)
        return unpacked(self.data)


def test_it_answers_only_on_loopback_to_its_own_name_and_address_and_only_reads(live):
    folder = store({"lr": 0.125}, result=1)
    Path("private.txt").write_text("hunter2")
    server = Server(live.start)
    port, path = server.port, server.path
    assert re.search(rf"ssh -N -L {port}:127.0.0.1:{port} \S*{socket.gethostname()}\n", server.process.text())
    listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
    assert [tuple(each.laddr) for each in listening] == [("127.0.0.1", port)]
    before = {each: each.stat().st_mtime_ns for each in Path("runs").rglob("*")}

    for host in (f"127.0.0.1:{port}", "localhost:9000"):
        status, page = server.ask(path, Host=host)
        assert status == 200 and b"lr=0.125" in page
    for host in ("rebound.example", f"localhost.example:{port}", ""):
        assert server.ask(path, Host=host)[0] == server.ask(f"{path}after/0", Host=host)[0] == 400
    others = [
        "/",
        "/x/after/0",
        "/x/",
        "/%C3%A9/after/1",
        f"{path}../private.txt",
        f"{path}{folder}/run.json",
    ]
    assert {server.ask(each) for each in others} == {
        (404, b"Open the whole address that `report --serve` has printed.")
    }
    assert {server.ask(path, method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
    assert before == {each: each.stat().st_mtime_ns for each in Path("runs").rglob("*")}

    assert "Address already in use" in command("report", "--serve", "--port", port, status=2)[1]
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(30) == 130 and "Traceback" not in server.process.text()


def test_no_link_brings_a_file_from_outside_the_run_into_the_page():
    picture = "media/x/0-1-00000000.png"
    folder = store(rows=[{"step": 0, "x": {"media": "image", "path": picture}}])
    Path("private.txt").write_text("hunter2")
    PIL.Image.new("L", (2, 2)).save("private.png")
    (folder / picture).parent.mkdir(parents=True)
    (folder / picture).symlink_to(Path("private.png").absolute())
    (folder / "config.yaml").unlink()
    (folder / "config.yaml").symlink_to(Path("private.txt").absolute())
    assert not re.search("hunter2|data:image", json.dumps(report()))


def test_an_update_reads_and_sends_only_what_is_new_also_when_a_run_joins_its_group(live):
    lengthen(store({"seed": 1}, result=1, best=best(1)), 100_000)
    lengthen(folder := live.run(), 100_000)
    server = Server(live.start)
    server.reaches(99_999)
    log(folder, {"step": 99_999, "other": 1.0})
    wait_for(lambda: len(server.update()["curves"]) == 3)  # The server has now imported all that it needs.
    finished, before = server.data["arrays"][server.data["curves"][0]["mean"][2]], bytes_read(server.process)
    log(folder, {"step": 100_000, "loss": 4.0})
    wait_for(lambda: unpacked(server.update(), 1)["last"][-1] == 100_000)
    assert finished in server.data["arrays"] and len(finished) > 1000 and finished.encode() not in server.body
    live.end(folder, status="finished", result=1, best=best(1))
    curve = server.reaches(100_000)
    assert (curve["runs"][0], curve["mean"][0], curve["high"][-1]) == (2, 2, 4)
    assert bytes_read(server.process) - before < (folder / "metrics.jsonl").stat().st_size / 10


@pytest.mark.parametrize("options", [(), ("--x", "tokens")])
def test_a_history_that_came_in_pieces_gives_the_curve_of_the_whole(live, options):
    rng, folder = random.Random(0), live.run()
    rows = [
        {"step": n // 2, "loss": math.nan if n == 4321 else rng.random(), "tokens": n // 2 * 8} for n in range(9001)
    ]
    text = "".join(json.dumps(row).replace("NaN", '"NaN"') + "\n" for row in rows)
    server, file = Server(live.start, *options), folder / "metrics.jsonl"
    scale, written = 8 if options else 1, 0
    for row in (700, 5000, 4000, 9000):  # The third is a resume from an earlier checkpoint.
        end = len("".join(text.splitlines(keepends=True)[: row + 1])) + 9 * (row < 9000)
        with open(file, "a") as opened:
            opened.write(text[written:end])
        os.truncate(file, written := end)
        served = server.reaches(row // 2 * scale)
    whole = unpacked(report(*options))
    assert sum(served["rows"]) == 9000 and served["broken"] == whole["broken"] != []
    for name in ("first", "last", "mean", "low", "high"):
        assert np.allclose(served[name][-500:], whole[name][-500:])
    assert sum(np.multiply(served["mean"], served["rows"])) == pytest.approx(np.nansum([row["loss"] for row in rows]))


def test_bad_options_are_refused_at_the_start_and_a_name_that_is_not_logged_yet_is_waited_for(live):
    folder = live.run(rows=[{"step": 0, "loss": 1.0}])
    assert "Add --serve" in command("report", "--port", 80, status=2)[1]
    assert "65535" in command("report", "--serve", "--port", 10**6, status=2)[1]
    assert "is a mirror" in command("report", "--serve", Path("mirror").absolute().as_uri(), status=2)[1]
    assert "--over fold" in command("report", "--serve", "--over", "fold", status=2)[1]
    server = Server(live.start, "--curve", "val_loss")
    assert "No run logged a number called val_loss" in server.update()["faults"][0]
    log(folder, {"step": 3, "val_loss": 0.5})
    assert server.reaches(3)["mean"] == [0.5] and server.data["faults"] == []
