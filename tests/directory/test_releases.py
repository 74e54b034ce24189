"""Runs that earlier releases stored. The fixtures are never regenerated.

Those of format 1 were made by commit 6c0e658, and those of format 2 by commit 12fe375.
All but `bundled` use only arithmetic that is the same on any machine.
"""

import json

import pytest
import torch
from project import assert_same, record, rows, run_ranks, tracked
from releases import FIXTURES, assert_ended_as, repeat, unpack

import runner


def test_a_run_stored_in_format_1_resumes(project):
    expected = unpack(project, "format-1")
    assert "Resuming at step 5 of 9" in project.run("+exp=tiny", "rate=0.5").out
    assert rows(project.only_run()) == expected["rows"]
    assert record(project.only_run())["result"] == expected["result"]


@pytest.mark.parametrize("name", ["trainer", "ranks", "stream", "child", "broken"])
def test_a_stopped_run_of_format_1_ends_with_its_recorded_bits(project, name):
    expected = unpack(project, f"format-1-{name}")
    folder, before, command = project.dir / expected["run"], project.runs(), expected["command"]
    first = run_ranks(project, expected["ranks"], *command)[0] if expected["ranks"] > 1 else project.run(*command)
    assert "Resuming at step" in first.out and project.runs() == before
    assert (rows(folder), record(folder)["result"]) == (expected["rows"], expected["result"])
    for link, weights in expected["weights"].items():
        saved = torch.load(folder / f"checkpoints/{link}.pt")["model"]
        assert {key: value.tolist() for key, value in saved.items()} == weights


def test_a_finished_run_of_format_1_is_found_read_and_evaluated(project):
    unpack(project, "format-1-child")
    (parent,) = (run for run in runner.find_runs(project.dir / "runs") if run.status == "finished")
    assert "finished already" in project.run("+exp=x", "steps=5").out
    assert "5/5" in project.run("ls").out and len(parent.metrics) == 5
    assert "step-5.pt" in project.run("show", parent.dir).out


@pytest.mark.parametrize("flags", [(), ("-m",)], ids=str)
@pytest.mark.parametrize("own_copy", [False, True])
def test_runs_of_a_bundled_experiment_that_an_upgrade_changed_go_on_with_their_saved_code(project, flags, own_copy):
    unpack(project, "format-1-bundled")
    if own_copy:  # As in a clone, where the bundled files are the project's.
        project.run("init")
        assert "code=saved" in project.refused("+exp=foo", "width=4", "epochs=12")
    asked = ["code=saved"] * own_copy
    stopped, finished = project.runs()
    saved, result = (stopped / "code/experiments/foo.py").read_text(), record(finished)["result"]
    assert "finished" in project.run(*flags, *asked, "+exp=foo", "width=4", "epochs=2").out
    project.run(*flags, *asked, "+exp=foo", "width=4", "epochs=12")
    assert [row["step"] for row in rows(stopped)] == list(range(12)) and record(finished)["result"] == result
    assert (stopped / "code/experiments/foo.py").read_text() == saved and "run.enumerate" not in saved


def test_the_starter_gives_the_weights_and_scores_of_its_released_version(project):
    project.run("+exp=foo", "epochs=3")
    released = next(FIXTURES.glob("format-1-bundled/runs/foo/*/code/experiments/foo.py"))
    project.write("experiments/foo.py", released.read_text())
    project.run("+exp=foo", "epochs=3", "directory.root=released")
    now, then = project.only_run(), project.only_run("released")
    assert_same(tracked(now / "checkpoints/latest.pt"), tracked(then / "checkpoints/latest.pt"))
    assert [row | {"step": 0} for row in rows(now)] == [row | {"step": 0} for row in rows(then)]
    assert record(now)["result"] == record(then)["result"]


def test_runs_whose_identity_held_a_secret_are_found(project):
    unpack(project, "format-1-secret")
    before, env = project.runs(), {"API_TOKEN": "made-up-value"}
    assert "finished already" in project.run("+exp=x", "steps=3", env=env).out
    assert "${secret:API_TOKEN}" in project.refused("+exp=x", env={"API_TOKEN": "another-value"})
    resumed = project.run("+exp=x", "token=${secret:API_TOKEN}", env={"API_TOKEN": "another-value"}).out
    assert "Resuming at step 2" in resumed and resumed.endswith("result: 6\n") and project.runs() == before


STOPPED = "nested child objects lanes stream microbatches shards script frozen secret media mode"


@pytest.mark.parametrize("name", STOPPED.split())
def test_a_stopped_run_of_format_2_opens_is_found_and_ends_with_its_recorded_bits(project, name):
    expected = unpack(project, f"format-2-{name}")
    folder, before = project.dir / expected["run"], project.runs()
    stored = runner.load_run(folder)
    assert stored.status == "stopped" and stored.metrics and stored.config["lr"] == stored.params["lr"]
    assert "Resuming at" in repeat(project, expected).out and project.runs() == before
    assert_ended_as(folder, expected)
    assert len(list(folder.glob("checkpoints/step-*.pt"))) <= 2  # The release's own have been pruned.
    if name == "media":
        finished = runner.load_run(folder)
        assert (finished.tags, finished.note) == (["paper"], "Figure 3")
        assert [each["step"] for each in finished.media["picture"] if each["path"].is_file()] == [1, 3, 5]


def test_a_finished_run_of_format_2_is_found_read_evaluated_and_cleaned(project):
    expected = unpack(project, "format-2-finished")
    folder, before = project.dir / expected["run"], project.files()
    assert "finished already" in repeat(project, expected).out and project.files() == before
    assert_ended_as(folder, expected)
    assert "kept for good" in project.run("show", folder).out
    assert json.loads(project.run("eval", folder, "--json").out)["result"] == expected["result"]
    project.run("export", folder, "-o", "weights.pt")
    assert torch.load(project.dir / "weights.pt")["weight"].tolist() == expected["weights"]["best"]["weight"]
    project.run("clean", "--only-best", "--yes")
    assert not list(folder.glob("checkpoints/step-*")) and (folder / "checkpoints/best.pt").exists()
    repeat(project, expected, "overwrite=true")
    assert_ended_as(folder, expected)
    assert not list(folder.glob(".earlier-*"))
    project.run("rm", "--status", "finished", "--yes")
    assert not folder.exists()
