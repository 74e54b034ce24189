"""Rows reach a logger that was down: once it is back, on a resume, or after the run's end."""

import json
import math

import pytest
import torch
from project import rows

from runner import Run

SERVICE = """
    import json, os
    from pathlib import Path

    class Service:
        def __init__(self, token):
            assert token == "not for the eyes"

        def open(self, run):
            self.file = Path(f"heard-{run.config['seed']}")

        def log(self, step, values):
            if step >= int(os.environ.get("DOWN", 99)):
                raise ConnectionError("no route")
            with self.file.open("a") as file:
                print(json.dumps({"step": step, **values}), file=file)

        def close(self, status):
            Path("status").write_text(status)
"""
COUNTER = """
    import os, threading
    def main(run):
        run.state(total=0)
        for step in run.steps(6):
            for thread in threading.enumerate():
                if thread.name == "runner-checkpoint":
                    thread.join()
            if str(step) == os.environ.get("KILL"):
                os.kill(os.getpid(), 9)
            run.log(half=step / 2)
"""
TOKEN = {"TOKEN": "not for the eyes"}


@pytest.fixture
def served(project):
    project.experiment("x", COUNTER, "checkpoint: {every_steps: 1}")
    project.write("service.py", SERVICE)
    project.write("configs/logger/service.yaml", "service:\n  _target_: service.Service\n  token: ${secret:TOKEN}")
    return project


def heard(project, seed=0):
    return [json.loads(line) for line in (project.dir / f"heard-{seed}").read_text().splitlines()]


def test_rows_that_a_killed_run_owed_are_sent_by_its_resume(served):
    served.run("+exp=x", "logger=service", env=TOKEN | {"DOWN": 1, "KILL": 4}, code=-9)
    assert not served.run("+exp=x", "logger=service", env=TOKEN).err
    assert heard(served) == rows(served.only_run())


@pytest.mark.parametrize("flags", [(), pytest.param(("-m",), marks=pytest.mark.slow)], ids=["alone", "in a sweep"])
def test_repeating_a_finished_run_sends_what_it_owes_and_only_once(served, flags):
    command = (*flags, "+exp=x", "logger=service")
    served.run(*command, env=TOKEN | {"DOWN": 2})
    assert "Repeating the command sends them" in (served.only_run() / "run.log").read_text()
    served.run(*command, env=TOKEN | {"DOWN": 4})
    assert len(heard(served)) == 4
    served.run(*command, env=TOKEN)
    assert heard(served) == rows(served.only_run()) and (served.dir / "status").read_text() == "finished"
    before = served.files()
    served.run(*command, env=TOKEN)
    assert served.files() == before


class Listener:
    def __init__(self):
        self.rows, self.is_down = [], False

    def answer(self):
        torch.rand(())
        if self.is_down:
            raise RuntimeError("503")

    def open(self, run):
        self.answer()
        self.rows = list(run.history())

    def log(self, step, values):
        self.answer()
        self.rows.append({"step": step, "loss": values["loss"]})

    def close(self, status):
        self.answer()


@pytest.mark.parametrize("down", [range(2, 5), range(-1, 3), range(4, 8)], ids=["midway", "at first", "to the end"])
def test_a_logger_that_comes_back_gets_each_row_once_and_in_order(tmp_path, caplog, down):
    logger, other = Listener(), Listener()
    logger.is_down = -1 in down
    with Run(tmp_path, loggers=[other, logger]) as run:
        generator = torch.get_rng_state()
        for step in run.steps(8):
            logger.is_down = step in down
            run.log(loss=step or math.inf)
        logger.is_down = False
        assert torch.equal(torch.get_rng_state(), generator)
    assert logger.rows == other.rows and len(other.rows) == 8
    assert caplog.text.count("503") == 1 and "lacks rows" not in caplog.text


def test_a_row_that_a_logger_cannot_take_holds_up_no_other(tmp_path, caplog):
    with Run(tmp_path, loggers=[logger := Listener()]) as run:
        for step in run.steps(3):
            run.log(other=1)
            run.log(loss=1)
            assert len(logger.rows) == step + 1
    assert len(logger.rows) == 3 and "lacks rows" in caplog.text
