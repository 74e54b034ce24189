"""Runs the scripts in `scripts/`, whole and with stops."""

import json
import shutil
import signal
from collections import Counter
from pathlib import Path

from project import TRAINERS, Project, assert_same, record, rows, run_ranks, tracked

CODES = {"SIGTERM": 128 + signal.SIGTERM, "SIGKILL": -signal.SIGKILL}


def with_script(project, library):
    shutil.copytree(Path(__file__).with_name("scripts"), project.dir, dirs_exist_ok=True)
    project.script, project.libraries = f"with_{library}.py", TRAINERS
    return project


def beside(project, name):
    return with_script(Project(project.dir.parent / name), project.script[5:-3])


def attempt(project, *overrides, ranks=1, code=0, **env):
    env |= {"EVENTS": project.dir.parent / "events"}
    if ranks > 1:
        return run_ranks(project, ranks, *overrides, env=env, codes=code)[0]
    return project.run(*overrides, env=env, code=code)


def events(project):
    return Counter((project.dir.parent / "events").read_text().split())


def alone(project, *overrides):
    """The result of the library without the runner."""
    lines = beside(project, "alone").run(*overrides, env={"ALONE": 1}).out.splitlines()
    return json.loads(lines[-1].partition("result ")[2])


def assert_same_end(first, second):
    assert record(first)["result"] == record(second)["result"]
    assert rows(first) == rows(second)
    assert not record(first).get("inexact")
    for name in ("latest.pt", "best.pt"):
        assert_same(*(tracked(folder / "checkpoints" / name)["model"] for folder in (first, second)), name)


def stop_and_compare(project, stops, *overrides, ranks=1, whole=None, **env):
    """`stops` are as in `SIGTERM@3`, for the third batch. Gives what each resume has printed."""
    if whole is None:
        attempt(whole := beside(project, "whole"), *overrides, ranks=ranks, **env)
    texts = []
    for number, stop in enumerate([*stops, ""]):
        code, workers = CODES.get(stop.partition("@")[0], 0), 2 * (number % 4 == 1)
        texts.append(attempt(project, *overrides, ranks=ranks, code=code, STOP=stop, WORKERS=workers, **env).text)
    assert_same_end(project.only_run(), whole.only_run())
    assert not [text for text in texts if "cannot be saved" in text or "Traceback" in text]
    return texts[1:]
