"""`watch`, in a pipe and on a terminal. test_sweeps.py has it follow a real sweep."""

import fcntl
import json
import math
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time
from pathlib import Path

import pytest
from live_runs import bytes_read, change, lengthen, log
from project import record, wait_for
from test_results import HOSTILE, best, command, in_empty_folder, store  # noqa: F401

TRAINING = {
    "step": 130,
    "total": None,
    "unit": "step",
    "position": [{"unit": "epoch", "count": 3, "total": 10}, {"unit": "batch", "count": 10, "total": 40}],
    "pace": {"steps_per_second": 12.4, "seconds_left": 180},
    "host": "node7.cluster.example",
    "card": "gpu 3",
}
FALLING = [{"step": step, "epoch": step, "loss": 1 - step / 8} for step in range(8)]


class Terminal:
    def __init__(self, start, columns, lines, *words):
        pyte = pytest.importorskip("pyte")
        self.screen = pyte.Screen(columns, lines)
        self._stream, (self.ours, self.theirs) = pyte.ByteStream(self.screen), pty.openpty()
        self.resize(columns, lines)
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        env |= {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
        self.process = start("watch", *words, stdin=self.theirs, stdout=self.theirs, stderr=self.theirs, env=env)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def shows(self, pattern):
        def found():
            while select.select([self.ours], [], [], 0.05)[0]:
                self._stream.feed(os.read(self.ours, 1 << 16))
            return re.search(pattern, "\n".join(line.rstrip() for line in self.screen.display))

        try:
            return wait_for(found, 30)
        except AssertionError:
            pytest.fail("\n".join([f"No {pattern} in:", *self.screen.display]))

    def colour_of(self, word):
        line, text = next((n, text) for n, text in enumerate(self.screen.display) if n and word in text)
        return self.screen.buffer[line][text.index(word)].fg


def test_a_terminal_shows_how_each_run_stands_at_any_width(live):
    store({"lr": 1}, result=0.5)
    store({"lr": 2}, result=math.nan)
    store({"lr": 3}, status="failed", error={"type": "ValueError", "message": HOSTILE})
    folder = live.run({"lr": 4}, rows=FALLING, **TRAINING)
    terminal = Terminal(live.start, 150, 12)
    terminal.shows(r"1 running, 2 finished, 1 failed\n *run +status.*\n\w{8} +running +foo lr=4 +epoch 3/10 32% +")
    terminal.shows(r"32% +12 steps/s +3m +node7 gpu 3 +█▇▆▅▄▃▂▁ +loss=0.125 epoch=7\n")
    terminal.shows(re.escape(r"ValueError: [red]<b>|*x*\x1b[2J"))
    assert [terminal.colour_of(word) for word in ("running", "finished ", "finished!")] == ["cyan", "green", "red"]

    log(folder, {"step": 8, "loss": math.nan})
    terminal.shows("▁× +loss=nan")
    terminal.resize(80, 24)
    terminal.shows(r"running +epoch 3/10 32% +12 steps/s +3m +node7 gpu 3\n +foo lr=4 +█▇▆▅▄▃▂▁× +loss=nan")
    log(folder, {"step": 8, "loss": 0.012345, "other": 0.54321})
    terminal.resize(45, 24)
    terminal.shows(r"running +epoch 3/10 32% +3m\n +foo lr=4 +\S+ +loss=0.012345 epoch=…\n")
    terminal.resize(80, 24)
    change(folder, times={"updated": time.time() - 300})
    terminal.shows(r"running +epoch 3/10 32% +silent for 5m +node7")
    live.end(folder)
    terminal.shows(r"died +foo lr=4 +epoch 3/10 32% +\S+ +Its process")
    os.write(terminal.ours, b"q")
    assert terminal.process.wait(30) == 0 and termios.tcgetattr(terminal.theirs)[3] & termios.ECHO


def test_a_terminal_counts_the_runs_that_do_not_fit_and_scrolls_to_them(live):
    for lr in range(20):
        store({"lr": lr}, result=lr)
    live.run({"lr": -1})
    terminal = Terminal(live.start, 100, 8)
    terminal.shows(r"(?s)running +foo lr=-1 .*lr=19 .*lr=16 .*Below: 16 finished")
    os.write(terminal.ours, b"\x1b[B")
    terminal.shows(r"(?s)lr=15 .*Above: 1 running. Below: 15 finished")
    os.write(terminal.ours, b"\x1b[6~" * 9)
    terminal.shows(r"(?s)lr=0 .*Above: 1 running, 15 finished. ↑")


def test_a_pipe_gets_plain_lines_from_before_the_first_run_until_its_end(live):
    watch = live.start("watch")
    wait_for(lambda: "No runs in runs" in watch.text())
    folder = live.run({"lr": 4, "api_token": "hunter2"}, **TRAINING)
    wait_for(lambda: "foo: running, epoch 3/10 32%, 12 steps/s, 3m left, node7 gpu 3\n" in watch.text())
    log(folder, {"step": 1, "loss": 0.25, HOSTILE: 1})
    wait_for(lambda: "gpu 3, loss=0.25" in watch.text())
    store({"lr": 4, "api_token": "hunter3"}, result=1)
    live.end(folder, status="finished", result=0.75)
    wait_for(lambda: "api_token=<hidden>: finished, epoch 3/10, result: 0.75  loss=0.25" in watch.text())
    watch.send_signal(signal.SIGINT)
    assert watch.wait(30) == 130
    assert not re.search("\x1b|hunter|Traceback", watch.text())


def test_a_run_on_another_host_is_running_for_as_long_as_it_renews_its_lease(live):
    folder = store(status="running", **TRAINING)
    (lease := folder / ".runner.lease-1").write_text(json.dumps({"host": "node7.cluster.example", "pid": 1}))
    watch = live.start("watch", folder.name[-8:])
    wait_for(lambda: "running, epoch 3/10" in watch.text())
    os.utime(lease, (0, 0))
    wait_for(lambda: "died, epoch 3/10" in watch.text())


def test_of_a_long_history_little_is_read_and_rows_that_a_resume_takes_back_go(live):
    lengthen(folder := live.run(best=best(0.9)), 400_000)
    kept = (folder / "metrics.jsonl").stat().st_size
    log(folder, {"step": 400_000, "loss": 1.5, "extra": 7})
    terminal = Terminal(live.start, 140, 8)
    terminal.shows("loss=1.5 extra=7 best:val_acc=0.9\n")
    before = bytes_read(terminal.process)
    log(folder, {"step": 400_001, "loss": 1.25})
    terminal.shows("loss=1.25 extra=7")
    assert bytes_read(terminal.process) - before < 20_000 and before < kept / 2

    os.truncate(folder / "metrics.jsonl", kept)
    log(folder, *({"step": 400_000 + n, "loss": 3.0 + n} for n in range(3)))
    terminal.shows("loss=5 best:val_acc=0.9\n")


def test_it_outlasts_its_folder_and_ends_with_its_reader(live):
    store(name="fop")
    assert "No run has the key lr" in command("watch", "--where", "lr=1", status=2)[1]
    watch = live.start("watch", "runs/foo", stdout=subprocess.PIPE)
    wait_for(lambda: "Waiting: runs/foo does not exist. Did you mean runs/fop?" in watch.text())
    store(result=1)
    assert b"finished" in watch.stdout.readline()
    Path("runs/foo").rename("runs/away")
    wait_for(lambda: "Not up to date: runs/foo does not exist" in watch.text())
    store({"lr": 2}, result=2)
    assert b"no longer listed" in watch.stdout.readline() and b"result: 2" in watch.stdout.readline()
    watch.stdout.close()
    assert watch.wait(30) == 0


@pytest.mark.slow
def test_a_real_runs_progress_never_falls_and_its_time_left_takes_in_its_validation(project):
    code = """
        import time
        def main(run):
            for epoch in run.epochs(4):
                for step in run.steps(10):
                    time.sleep(0.1)
                time.sleep(3)
    """
    project.experiment("x", code)
    process, seen = project.start("+exp=x"), {}
    while process.code is None:
        for each in map(record, project.runs()):
            seen[each["times"]["updated"]] = each
        time.sleep(0.1)
    end, paces = record(project.only_run())["times"]["finished"], {at: r["pace"] for at, r in seen.items() if r["pace"]}
    assert {each["unit"] for each in seen.values() if each["step"]} == {"step"}
    assert [each["share"] for each in paces.values()] == sorted(each["share"] for each in paces.values())
    errors = [at + each["seconds_left"] - end for at, each in paces.items() if 0.3 < each["share"] < 1]
    assert -5 < errors[0] < 10  # Without the validations it would be -9.


def test_a_run_that_is_killed_at_once_has_recorded_what_its_steps_count(project):
    code = """
        import os
        def main(run):
            for epoch in run.epochs(4):
                for step in run.steps(10):
                    run.log(loss=1.0)
                    if step == 3:
                        os.kill(os.getpid(), 9)
    """
    project.experiment("x", code)
    project.run("+exp=x", code=-9)
    assert record(project.only_run())["unit"] == "step"
