"""rm, clean and tag, over runs that real processes made."""

import json
import shutil
import sys

import pytest
import torch
from project import Project, asking, assert_same_run, record, wait_for

from runner import load_run

CODE = """
    import os, pathlib, time, torch

    def main(run):
        model = torch.nn.Linear(64, 64)
        run.track(model=model)
        ends = []
        for length in run.cfg.lengths:
            for step in run.steps(length):
                model.bias.data += run.cfg.lr * torch.rand(64)
                run.log(score=-abs(run.step - 1))
                if step == 3 and os.environ.get("FAIL"):
                    raise ValueError("asked to fail")
                while step == 3 and os.environ.get("HOLD") and not pathlib.Path("go").exists():
                    pathlib.Path("held").touch()
                    time.sleep(0.02)
            ends.append(model.bias.sum().item())
        return sum(ends)
"""
CONFIG = "lr: 1\nlengths: [6]\ncheckpoint: {monitor: score, mode: max, every_steps: 1, keep_last: 3}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    project.experiment("small", CODE, CONFIG)
    project.run("+exp=small")
    project.run("+exp=small", "lr=2", env={"FAIL": 1}, code=1)
    return project


@pytest.fixture
def runs(project, trained):
    """A finished run and a failed one."""
    shutil.copytree(trained.dir, project.dir, symlinks=True, dirs_exist_ok=True)
    return sorted(project.runs(), key=lambda folder: record(folder)["status"] != "finished")


def checkpoints(folder):
    return {str(path.relative_to(folder / "checkpoints")) for path in (folder / "checkpoints").rglob("*")}


def test_rm_shows_what_would_go_and_deletes_only_after_a_yes(project, runs):
    finished, failed = runs
    before = project.files()
    assert "Add --yes" in project.refused("rm", "--status", "failed")
    process, shown = asking(project, "rm", "--status", "failed")
    assert failed.name in shown and finished.name not in shown and "Delete 1 run, freeing " in shown
    process.communicate("\n")
    assert process.returncode == 1 and project.files() == before
    process, _ = asking(project, "rm", failed.name[-8:])
    assert "Deleted 1 run" in process.communicate("y\n")[0]
    assert project.files() == {path: content for path, content in before.items() if not path.is_relative_to(failed)}


def test_rm_refuses_what_would_take_more_than_was_meant(project, runs):
    assert "Say which runs" in project.refused("rm", "--yes")
    assert "is not a folder" in project.refused("rm", "", "--yes")
    assert "is not a folder" in project.refused("rm", runs[0] / "checkpoints/step-5.pt", "--yes")
    assert "Did you mean lr?" in project.refused("rm", "--where", "lrr!=1", "--yes")


@pytest.mark.slow
def test_rm_leaves_links_foreign_folders_and_runs_inside_a_named_one(project, runs):
    project.run("+exp=small", "directory=named", "lr=3")
    named, elsewhere = project.dir / "runs/small", project.dir / "elsewhere"
    runs[1].rename(elsewhere)
    runs[1].symlink_to(elsewhere)
    (named / "data").symlink_to(project.dir / "configs")
    foreign = project.write("runs/other/run.json", json.dumps(record(runs[0]))).parent
    assert "Add --all" in project.run("rm", "--where", "lr=3", "--yes", code=1).err
    project.run("rm", "--where", "lr=3", "--yes", "--all")
    assert set(named.iterdir()) == set(runs) and (project.dir / "configs/exp/small.yaml").exists()
    assert "Resuming" not in project.run("+exp=small").text and load_run(runs[0]).status == "finished"

    result = project.run("rm", "runs", "--yes", code=1)
    assert "it is a link" in result.err and "may not have made" in result.err
    assert not runs[0].exists() and (foreign / "run.json").exists() and load_run(elsewhere).status == "failed"


def test_a_live_run_is_tagged_but_never_deleted(project, runs):
    process = project.start("+exp=small", "lr=2", env={"HOLD": 1})
    wait_for((project.dir / "held").exists)
    assert "it is running" in project.run("rm", runs[1], "--yes", code=1).err
    assert "Nothing to clean" in project.run("clean", runs[1], "--yes").out
    project.run("tag", runs[1], "live")
    (project.dir / "go").touch()
    assert process.wait().code == 0 and load_run(runs[1]).tags == ["live"]


@pytest.mark.slow
def test_a_run_that_goes_on_while_rm_asks_is_left(project, runs):
    process, _ = asking(project, "rm", "--status", "failed")
    project.run("+exp=small", "lr=2")
    assert "has changed since it was listed" in process.communicate("y\n")[1]
    assert process.returncode == 1 and load_run(runs[1]).status == "finished"


def test_a_run_whose_deletion_was_cut_short_is_not_finished_and_can_be_deleted_again(project, runs):
    script = (
        "import os, shutil, sys, runner.cli; shutil.rmtree = lambda path: os._exit(9); runner.cli.main(sys.argv[1:])"
    )
    project.run("rm", runs[0], "--yes", command=[sys.executable, "-c", script], code=9)
    assert load_run(runs[0]).status == "died"
    project.run("rm", runs[0], "--yes")
    assert not runs[0].exists()


def test_clean_keeps_best_latest_and_permanent_and_the_run_is_still_finished(project, runs):
    finished, failed = runs
    folder, untouched = finished / "checkpoints", checkpoints(failed)
    theirs = {"step-5.shards/0", "epoch=3.ckpt", "step-4.pt.damaged"}
    for name in theirs:
        project.write(folder / name, "data")
    project.write(folder / "kept.json", '{"5": ["step-5.pt"]}')
    torch.save({"theirs": 1}, folder / "step-1.pt")
    always = {"best.pt", "best-1-2.pt", "step-1.pt", "kept.json", "step-5.shards", *theirs}

    out = project.run("clean", "--yes").out
    assert "step-4.pt" in out and "Left out 1 unfinished run" in out and checkpoints(failed) == untouched
    assert checkpoints(finished) == always | {"latest.pt", "step-6.pt", "step-5.pt"}
    assert "Nothing to clean" in project.run("clean").out

    project.run("clean", "--only-best", "--yes")
    assert checkpoints(finished) == always and "model" in torch.load(folder / "best.pt")
    before = project.files()
    assert str(record(finished)["result"]) in project.run("+exp=small").text and project.files() == before


def test_clean_deletes_nothing_when_the_latest_is_damaged(project, runs):
    (runs[0] / "checkpoints/latest.pt").chmod(0o644)
    with open(runs[0] / "checkpoints/latest.pt", "r+b") as file:
        file.seek(5000)
        file.write(b"flipped")
    before = checkpoints(runs[0])
    assert "is damaged" in project.run("clean", "--yes", code=1).err and checkpoints(runs[0]) == before


@pytest.mark.slow
def test_a_run_with_no_best_keeps_its_latest_under_only_best(project, runs):
    project.run("+exp=small", "checkpoint.monitor=null", "directory.root=plain")
    project.run("clean", "plain", "--only-best", "--yes")
    assert checkpoints(project.only_run("plain")) == {"latest.pt", "step-6.pt"}


@pytest.mark.slow
def test_a_cleaned_run_of_two_loops_evaluates_and_goes_on_as_before(project, runs):
    project.run("+exp=small", "lengths=[3,5]", "directory.root=two")
    folder = project.only_run("two")
    before, files = project.run("eval", folder, "--json"), checkpoints(folder)
    project.run("clean", "two", "--yes")
    assert checkpoints(folder) < files and project.run("eval", folder, "--json") == before
    project.run(f"resume='{folder}'", "lengths=[3,7]", "directory.root=child")
    project.run("+exp=small", "lengths=[3,7]", "directory.root=whole")
    assert_same_run(project.only_run("child"), project.only_run("whole"))


@pytest.mark.slow
def test_a_child_stays_whole_when_its_parent_is_deleted(project, runs):
    project.run(f"resume='{runs[0]}'", "lengths=[9]", "directory.root=child")
    project.run("rm", runs[0], "--yes")
    child = project.only_run("child")
    project.run(f"resume='{child}'", "lengths=[12]", "directory.root=grandchild")
    project.run("+exp=small", "lengths=[12]", "directory.root=whole")
    assert_same_run(project.only_run("grandchild"), project.only_run("whole"))


def test_tags_and_the_note_are_filtered_on_and_are_no_part_of_the_identity(project, runs):
    def listed(test):
        return [row["status"] for row in json.loads(project.run("ls", "--where", test, "--json").out)]

    project.run("tag", runs[0].name[-8:], "paper", "old", "--note", "Figure 3, \x1b[2J")
    assert project.run("tag", runs[0], "v2", "--remove", "old").out == "tags: paper, v2\nnote: Figure 3, \\x1b[2J\n"
    assert json.loads((runs[0] / "tags.json").read_text()) == {"tags": ["paper", "v2"], "note": "Figure 3, \x1b[2J"}
    assert (listed("tag=v2"), listed("tag!=paper"), listed("note=figure")) == (["finished"], ["failed"], ["finished"])
    assert "paper, v2" in project.run("show", runs[0]).out
    project.run("+exp=small")
    assert set(project.runs()) == set(runs)
    assert "Did you mean paper?" in project.refused("tag", runs[0], "--remove", "papr")
    assert "cannot be a tag" in project.refused("tag", runs[0], "a,b")


def test_an_experiments_own_tags_file_is_neither_read_nor_replaced(project, runs):
    (runs[0] / "tags.json").write_text('{"tags": ["NOUN", "VERB"]}')
    assert load_run(runs[0]).tags == [] and "left as it is" in project.refused("tag", runs[0], "paper")
