"""A run's folder: what the runner did not write, or may still need, is never lost."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from project import Project, asking, assert_same_run, record, rows

CODE = """
    import os, pathlib, resource, signal, torch
    from project import wait_for_saves

    def main(run):
        model = torch.nn.Linear(4, 4)
        run.track(model=model)
        for step in run.steps(run.cfg.steps):
            wait_for_saves()
            model.bias.data += run.cfg.lr * torch.rand(4)
            run.log(score=-abs(step - run.cfg.peak))
            exec(os.environ.get(f"AT_{step}", ""))
        run.save("bias.pt", model.bias.data)
        run.load_best()
        return model.bias.sum().item()
"""
CONFIG = """
    lr: 1
    steps: 12
    peak: 2
    checkpoint: {monitor: score, mode: max, every_steps: 1, keep_every: 4}
    diagnostics: {enabled: false}
"""
STOP = {"AT_8": "run.stop()"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Two projects, each with the one run: stopped after 9 steps, and finished."""
    made = {}
    for name, env, code in (("stopped", STOP, 75), ("finished", {}, 0)):
        made[name] = project = Project(tmp_path_factory.mktemp(name))
        project.experiment("x", CODE, CONFIG)
        project.run("+exp=x", env=env, code=code)
        project.run("tag", project.only_run(), "keep")
    return made


def copied(source, project):
    shutil.copytree(source.dir, project.dir, symlinks=True, dirs_exist_ok=True)
    return project.only_run()


@pytest.fixture
def stopped(stored, project):
    return copied(stored["stopped"], project)


@pytest.fixture
def finished(stored, project):
    return copied(stored["finished"], project)


@pytest.fixture
def unstopped(stored):
    return stored["finished"].only_run()


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_of_the_experiment_outlive_pruning_whatever_their_names(project, unstopped):
    project.experiment("x", CODE, CONFIG)
    names = ["step-3.pt", "step-7.pt", "step-99.pt", "best-model.pt", "best-1-1.pt", "best-2-3.pt"]
    save = f"for name in {names}: torch.save(name, run.dir / 'checkpoints' / name)"
    project.run("+exp=x", env=STOP | {"AT_1": save}, code=75)
    project.run("+exp=x")
    assert_same_run(project.only_run(), unstopped)
    project.run("clean", "--only-best", "--yes")
    project.run("+exp=x", "overwrite=true")
    kept = [torch.load(path) for path in project.only_run().rglob("*.pt*") if "checkpoints" in path.parts]
    assert sorted(each for each in kept if isinstance(each, str)) == sorted(names)


@pytest.mark.parametrize(("link", "step"), [("latest.pt", 6), ("latest.pt", 4), ("best.pt", 2)])
def test_a_write_through_a_link_fails_or_costs_nothing(project, unstopped, link, step):
    project.experiment("x", CODE, CONFIG)
    save = f"wait_for_saves(); torch.save('mine', run.dir / 'checkpoints/{link}')"
    result = project.run("+exp=x", env={f"AT_{step}": save}, code=0 if os.geteuid() == 0 else 1)
    folder = project.only_run()
    if result.code:
        project.run("+exp=x")
    else:
        assert "mine" in [torch.load(path) for path in folder.glob("checkpoints/*.pt*")]
    assert_same_run(folder, unstopped)
    assert torch.load(folder / "checkpoints/step-4.pt")["_runner"]["step"] == 4


def test_a_run_that_goes_back_for_its_best_deletes_no_later_step(project, unstopped):
    project.experiment("x", CODE, CONFIG)
    project.run("+exp=x", "peak=5", env=STOP, code=75)
    folder = project.only_run() / "checkpoints"
    later = {path: path.read_bytes() for path in folder.glob("step-[89].pt")}
    (folder / "best.pt").resolve().unlink()
    assert "Resuming at step 4" in project.run("+exp=x", "peak=5", env={"AT_6": "run.stop()"}, code=75).out
    assert len(later) == 2 and {path: path.read_bytes() for path in later} == later
    project.run("+exp=x", "peak=5")
    assert torch.load(folder / "best.pt")["_runner"]["step"] == 5 and not record(folder.parent).get("inexact")


def test_a_child_never_goes_back_past_its_own_start(project):
    project.experiment("x", CODE, CONFIG)
    project.run("+exp=x", "peak=5", env=STOP, code=75)
    parent = project.only_run()
    command = [f"resume={parent}", "lr=2"]
    project.run(*command, env={"AT_10": "run.stop()"}, code=75)
    (child,) = set(project.runs()) - {parent}
    (child / "checkpoints/best.pt").resolve().unlink()
    assert "Resuming at step 11" in project.run(*command).out
    assert "best checkpoint, of step 5, was lost" in record(child)["inexact"][0]
    assert (child / "checkpoints/step-4.pt").read_bytes() == (parent / "checkpoints/step-4.pt").read_bytes()


@pytest.mark.parametrize("damage", [lambda path: path.write_text('{"tags": ["ke'), Path.unlink])
def test_a_filter_deletes_no_run_whose_tags_are_in_doubt(project, finished, damage):
    damage(finished / "tags.json")
    before = project.files()
    assert finished.name in project.run("rm", "--where", "tag!=keep", "--yes", code=1).err
    assert project.files() == before


def test_a_run_that_is_tagged_while_rm_asks_is_left(project, finished):
    process, _ = asking(project, "rm", "--where", "tag!=paper")
    project.run("tag", finished, "paper")
    assert finished.name in process.communicate("y\n")[1] and (finished / "checkpoints/best.pt").exists()


def test_a_filter_deletes_foreign_files_only_with_all(project, finished):
    (finished / "figure.png").write_text("mine")
    assert "figure.png" in project.run("rm", "--status", "finished", "--yes", code=1).err
    project.run("rm", "--status", "finished", "--yes", "--all")
    assert not finished.exists()


@pytest.mark.parametrize("lost", [["run.json"], ["run.json", "origin.json", ".manifest"]])
def test_a_cleaned_run_that_has_lost_its_record_is_not_started_again(project, finished, lost):
    project.run("clean", "--only-best", "--yes")
    for name in lost:
        (finished / name).write_text("")
    assert "lost its records" in project.refused("+exp=x")


@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), Path.unlink, lambda path: os.truncate(path, 30)])
def test_edited_code_is_refused_although_the_list_of_imports_is_damaged(project, stopped, unstopped, damage):
    damage(stopped / "imports.jsonl")
    project.edit("experiments/x.py", "+= run", "-= run")
    assert "code=saved" in project.refused("+exp=x")
    project.run("+exp=x", "code=saved")
    assert_same_run(stopped, unstopped)


def test_no_command_writes_over_a_file_of_a_run(project, finished):
    (project.dir / "shortcut").symlink_to(finished / "checkpoints")
    for path in (finished / "checkpoints/step-12.pt", "shortcut/step-60.pt", finished / "bias.pt"):
        assert "Choose another" in project.refused("export", finished, "-o", path)
    assert "Choose another" in project.refused("report", "-o", finished / "code/report.html")
    project.run("export", finished, "-o", finished / "weights.pt")


@pytest.mark.parametrize("place", [["directory.root=again"], ["directory=named", "directory.root=again"]])
def test_an_overwrite_in_another_place_leaves_the_named_run_alone(project, finished, place):
    before = contents(finished)
    project.run(f"resume={finished}", "overwrite=true", *place)
    assert contents(finished) == before and not (project.only_run("again") / "tags.json").exists()
    assert_same_run(project.only_run("again"), finished)


def test_a_permanent_step_that_meets_a_full_disk_is_made_up_for(project):
    project.experiment("x", CODE, CONFIG)
    limit = "signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))"
    result = project.run("+exp=x", env={"AT_3": limit.format(6000), "AT_4": limit.format(-1)})
    assert "kept for good in its place" in result.err
    assert list(json.loads((project.only_run() / "checkpoints/kept.json").read_text())) == ["5", "8", "12"]


def test_a_full_disk_and_a_damaged_list_of_steps_get_a_few_lines(project, finished):
    limit = ["bash", "-c", 'trap "" XFSZ; ulimit -f 1; "$0" -m runner "$@" 2>&1 | cat', sys.executable]
    text = project.run("export", finished, "-o", "weights.pt", command=limit).text
    assert "File too large" in text and "Traceback" not in text and not list(project.dir.glob("*weights*"))
    full = "open('/dev/full', 'wb', 0).write(b'x')"
    text = project.run("+exp=x", "lr=2", env={"AT_11": full}, code=1).text
    assert "No space left" in text and "Traceback" not in text
    (finished / "checkpoints/kept.json").write_text('{"four": []}')
    assert "kept.json is damaged" in project.run("show", finished).err
    assert "kept.json is damaged" in project.run("clean", finished, "--yes", code=1).err


WRITER = """
    import os, torch
    def main(run):
        run.state(unused=0)
        (run.dir / "rows.csv").write_text("head ")
        torch.save("untrained", run.dir / "mine.pt"), run.save("state.json", "untrained")
        held = open(run.dir / "held.log", "w", buffering=1)
        for epoch in run.epochs(4):
            print(epoch, file=held), print(epoch, file=open(run.dir / "rows.csv", "a"), flush=True)
            if epoch == 1:
                torch.save("trained", run.dir / "mine.pt"), run.save("state.json", "trained")
            if epoch == 2 and os.environ.get("STOP"):
                run.stop()
        (run.dir / "scores.txt").write_text(run.cfg.split)
        return [torch.load(run.dir / "mine.pt"), run.load("state.json"), *(run.dir / "rows.csv").read_text().split()]
"""


def test_code_above_the_loop_writes_over_no_later_file_in_a_resume_or_an_eval(project):
    project.experiment("x", WRITER, "split: test")
    project.run("+exp=x", env={"STOP": 1}, code=75)
    project.run("+exp=x")
    folder = project.only_run()
    assert record(folder)["result"] == ["trained", "trained", "head", "0", "1", "2", "3"]
    assert [(folder / name).read_text().split() for name in ("held.log.aside", "held.log")] == [list("0123"), ["3"]]
    before = project.files()
    project.run("eval", folder, "split=other")
    assert {path: content for path, content in project.files().items() if path in before} == before
    assert (folder / "eval/scores.txt").read_text() == "other"


def test_what_edited_code_writes_above_the_loop_stands_beside_the_earlier_version(project):
    project.experiment("x", WRITER, "split: test")
    project.run("+exp=x", env={"STOP": 1}, code=75)
    project.edit("experiments/x.py", "head ", "heading ")
    assert "rows.csv.aside" in project.run("+exp=x", "code=current").err
    texts = [(project.only_run() / name).read_text().split() for name in ("rows.csv.aside", "rows.csv")]
    assert texts == [["head", *"012"], ["heading", "3"]]


FOREIGN = [
    "notes.txt",
    "model.pt",
    "media/mine.png",
    "code/notes.md",
    "checkpoints/step-3.pt",
    "checkpoints/step-10.pt",
    "checkpoints/step-50.pt",
    "checkpoints/best-model.pt",
    "checkpoints/best-7-7.pt",
    "checkpoints/step-9.shards/0.pt",
    "checkpoints/.mine.partial",
]
DAMAGE = {
    "gone": lambda content: None,
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(len(content)),
    "flipped": lambda content: content[:-40] + bytes(byte ^ 1 for byte in content[-40:-39]) + content[-39:],
}
COMMANDS = {
    "resume": ["+exp=x"],
    "overwrite": ["+exp=x", "overwrite=true"],
    "clean": ["clean", "--yes"],
    "only-best": ["clean", "--only-best", "--yes"],
    "rm": ["rm", "--where", "tag!=keep", "--yes"],
    "export": ["export", "{}", "-o", "{}/checkpoints/step-8.pt"],
}
OURS = [
    *("run.json", "origin.json", ".manifest", "tags.json", "config.yaml", "imports.jsonl", "metrics.jsonl"),
    *("code/experiments/x.py", "checkpoints/kept.json", "checkpoints/best-2-3.pt", "checkpoints/step-4.pt"),
    *("checkpoints/best.pt", "checkpoints/latest.pt", "newest"),
]


def weights(folder):
    """The bias in each checkpoint below a folder that loads, whatever its name."""
    found = set()
    for path in (path for path in folder.rglob("*.pt*") if path.is_file() and "bias" not in path.name):
        try:
            found.add(tuple(torch.load(path)["model"]["bias"].tolist()))
        except Exception:
            continue
    return found


@pytest.mark.slow
@settings(
    max_examples=int(os.environ.get("EXAMPLES", 15)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.sampled_from(["stopped", "finished"]),
    st.sets(st.sampled_from(FOREIGN), min_size=1),
    st.sampled_from(OURS),
    st.sampled_from(list(DAMAGE)),
    st.lists(st.sampled_from(list(COMMANDS)), min_size=1, max_size=3),
)
@example("stopped", set(FOREIGN), ".manifest", "gone", ["resume", "clean", "overwrite"])
@example("finished", set(FOREIGN), "run.json", "empty", ["only-best", "rm", "resume"])
@example("finished", set(FOREIGN), "checkpoints/best-2-3.pt", "flipped", ["only-best"])
def test_no_command_loses_a_foreign_file_or_a_needed_checkpoint(stored, state, foreign, ours, damage, commands):
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        folder = copied(stored[state], project)
        newest = f"checkpoints/{os.readlink(folder / 'checkpoints/latest.pt')}"
        for name in foreign:
            project.write(folder / name, f"mine: {name}")
        victim = newest if ours == "newest" else ours
        content = DAMAGE[damage]((folder / victim).read_bytes())
        staying = {newest, "checkpoints/best-2-3.pt", "checkpoints/step-4.pt", "checkpoints/step-8.pt"} - {victim}
        biases = {name: tuple(torch.load(folder / name)["model"]["bias"].tolist()) for name in staying}
        (folder / victim).unlink()
        if content is not None:
            (folder / victim).write_bytes(content)
        for name in commands:
            result = project.run(*(word.format(folder) for word in COMMANDS[name]), code=None)
            assert result.code in (0, 1, 2) and "Traceback" not in result.text, result.text
            trained = name in ("resume", "overwrite") and result.code == 0
            if trained and record(folder)["status"] == "finished" and not record(folder).get("inexact"):
                assert record(folder)["result"] == record(stored["finished"].only_run())["result"]
                assert victim == "metrics.jsonl" or rows(folder) == rows(stored["finished"].only_run())
            if trained and state == "stopped":
                biases.pop(newest, None)  # Later steps have taken its place.
            if name == "only-best" and "Deleted checkpoints of 1" in result.out:
                assert (folder / "checkpoints/best.pt").exists() or victim == "checkpoints/best.pt"
                biases = {name: bias for name, bias in biases.items() if "best" in name}
                assert weights(folder)
            assert {f"mine: {name}".encode() for name in foreign} <= contents(folder), result.text
            assert set(biases.values()) <= weights(folder), result.text
