"""Hydra's own Optuna sweeper, for those who install it."""

import contextlib
import shlex
import shutil
import sqlite3
import sys

import pytest
import yaml
from project import record

pytestmark = pytest.mark.slow
SEARCHED = """
    def main(run):
        for _ in run.steps(1):
            run.log(val_acc=run.cfg.x)
        return eval(run.cfg.result, {"x": run.cfg.x})
"""
CONFIG = """
    defaults: [{override /hydra/sweeper: optuna}, {override /hydra/sweeper/sampler: tpe}]
    x: 0.5
    result: x
    checkpoint: {monitor: val_acc, mode: max}
    hydra: {sweeper: {n_trials: 2, n_jobs: 2, params: {x: "interval(0, 1)"}}}
"""
SEARCH = ("-m", "+exp=search", "device=cpu")


def best_value(project):
    (path,) = project.dir.glob("runs/.sweeps/*/optimization_results.yaml")
    value = yaml.safe_load(path.read_text())["best_value"]
    shutil.rmtree(path.parent)
    return value


def results(project, name="search"):
    return [record(folder)["result"] for folder in project.runs(f"runs/{name}")]


def test_it_follows_the_runners_rules(project, monkeypatch):
    """One test, as the old Optuna needs a server of its own."""
    project.experiment("search", SEARCHED, CONFIG)
    assert "use the `search` command" in project.refused(*SEARCH)
    monkeypatch.syspath_prepend(f"{sys.prefix}/hydras-sweeper")  # `make test-all` installs it there.
    project.libraries = ("optuna",)

    stored = [*SEARCH, "hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=mine"]
    project.run(*stored)
    assert best_value(project) == max(results(project))
    assert "3 finished (2 had finished before)" in project.run(*stored, "hydra.sweeper.n_trials=3").out
    assert best_value(project) == max(results(project))
    with contextlib.closing(sqlite3.connect(project.dir / "study.db")) as study:
        assert sorted(value for (value,) in study.execute("select value from trial_values")) == sorted(results(project))

    for launcher in ("local", "joblib"):
        options = [f"hydra/launcher={launcher}", "hydra.launcher.n_jobs=1", "hydra.sweeper.direction=minimize"]
        refusal = project.run(*SEARCH, *options, code=2)
        assert "hydra.sweeper.direction=maximize" in refusal.err and "Best parameters" not in refusal.text
    assert "does not follow checkpoint.monitor" in project.run(*SEARCH, "name=other", "result=-x", code=2).err
    project.run(*SEARCH, "name=other", "result=-x", "hydra.sweeper.direction=minimize")
    assert best_value(project) == min(results(project, "other"))

    failed = project.run(*SEARCH, "name=fails", "result='1 / (x > 0.6) * x'", "hydra.sweeper.n_trials=4", code=1)
    assert best_value(project) == max(filter(None, results(project, "fails"))) and "Traceback" not in failed.text
    assert "2 failed" in project.run(*SEARCH, "name=all", "result='1 / 0'", code=1).out
    assert "needs a number as the result" in project.run(*SEARCH, "name=none", "result=None", code=2).err

    project.run(*SEARCH, "name=dict", "result='dict(size=-x, val_acc=x)'")
    assert best_value(project) == max(each["val_acc"] for each in results(project, "dict"))

    assert " 'seed=range(9)' " in project.refused(*SEARCH, "+hydra.sweeper.params.seed='range(9)'")
    project.run(*shlex.split(project.refused(*SEARCH, "name=seeds", "seed=0,1").partition("python -m runner")[2]))
    assert [record(folder)["params"]["seed"] for folder in project.runs("runs/seeds")] == [0, 1]
