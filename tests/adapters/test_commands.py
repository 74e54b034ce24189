"""The runner's commands on a run whose trainer is attached."""

import csv

import pytest
import torch
from attached import attempt, beside, stop_and_compare, with_script
from project import assert_same, record, rows, tracked

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("library", ["lightning", "hugging_face", "accelerate"])
def test_verify_export_eval_compare_and_report(project, library):
    assert "Exact:" in with_script(project, library).run("verify", "--steps", 3, "--inner", 2, "epochs=1").out
    attempt(project)
    folder = project.only_run()
    project.run("export", folder, "-o", "weights.pt")
    assert_same(torch.load(project.dir / "weights.pt"), tracked(folder / "checkpoints/best.pt")["model"])
    last = [row["eval_loss"] for row in rows(folder) if "eval_loss" in row][-1]
    assert f"{last:.5g}" in project.run("compare", "--metric", "eval_loss").out
    project.run("report", "-o", "report.html")
    assert "eval_loss" in (project.dir / "report.html").read_text()
    if library != "accelerate":  # Its script reads below the loop what only the loop sets.
        before = project.files()
        project.run("eval", folder)
        assert {path: content for path, content in project.files().items() if path in before} == before


@pytest.mark.parametrize(
    ("library", "fixed", "short", "long"),
    [
        ("lightning", "epochs=9", "max_steps=2", "max_steps=5"),
        ("lightning", "max_steps=-1", "epochs=1", "epochs=2"),
        ("hugging_face", "form=constant", "max_steps=2", "max_steps=6"),
    ],
)
def test_a_longer_child_ends_as_a_fresh_run(project, library, fixed, short, long):
    attempt(with_script(project, library), fixed, short)
    parent = project.only_run()
    attempt(project, f"runner.resume={parent}", long)
    attempt(fresh := beside(project, "fresh"), fixed, long)
    (child,) = set(project.runs()) - {parent}
    assert_same(*(tracked(each / "checkpoints/latest.pt")["model"] for each in (child, fresh.only_run())))


def test_lightnings_own_files_are_those_of_an_unstopped_run(project):
    stop_and_compare(with_script(project, "lightning"), ["SIGTERM@3", "SIGTERM@7"])
    tables = [next(each.rglob("metrics.csv")) for each in (project.dir, project.dir.parent / "whole")]
    ours, theirs = ({tuple(sorted(row.items())) for row in csv.DictReader(each.open())} for each in tables)
    assert ours == theirs and len(list(project.dir.rglob("version_*"))) == 1


def test_the_runs_seed_reaches_the_hugging_face_trainer(project):
    with_script(project, "hugging_face").edit(
        "with_hugging_face.py", "    model, counting,", "    torch.manual_seed(0)\n    model, counting,"
    )
    for seed in (1, 2):
        attempt(project, f"seed={seed}", "augments=false", "epochs=1")
    assert len({record(folder)["result"]["weights"] for folder in project.runs()}) == 2


@pytest.mark.parametrize("library", ["lightning", "hugging_face", "accelerate"])
def test_overwrite_starts_again_in_a_script_that_looks_for_its_latest_checkpoint(project, library):
    attempt(with_script(project, library), "form=latest")
    first = record(folder := project.only_run())["result"], rows(folder)
    attempt(project, "form=latest", "runner.overwrite=true", STOP="SIGTERM@3", code=143)
    attempt(project, "form=latest")
    assert (record(folder)["result"], rows(folder)) == first and not record(folder).get("inexact")


@pytest.mark.parametrize("library", ["lightning", "hugging_face"])
def test_a_compiled_model_resumes_and_leaves_the_trainers_checkpoints_as_they_were(project, library):
    stop_and_compare(with_script(project, library), ["SIGTERM@18"], "epochs=4", COMPILED=1)
    folders = project.only_run(), next((project.dir.parent / "whole").rglob("origin.json")).parent
    ours, theirs = (
        sorted(path.name for kind in ("*.ckpt", "checkpoint-*") for path in each.rglob(kind)) for each in folders
    )
    assert ours == theirs != []
