"""Images and histograms in the log."""

import json
import math

import numpy as np
import PIL.Image
import pytest
import torch
from project import rows, run_ranks

from runner import Histogram, Image, Run, RunnerError, load_run

CODE = """
    import os, signal, threading, torch
    from runner import Histogram, Image

    def main(run):
        state = run.state(x=torch.zeros(2, 3, 4, 4))
        run.log(first=Image(torch.rand(4, 4)))
        for step in run.steps(run.cfg.steps):
            state.x = state.x / 2 + torch.rand(2, 3, 4, 4) / 2
            run.log(samples=Image(state.x), **{"../w/0": Histogram(state.x)})
            if os.environ.get("KILL") == str(step):
                for thread in threading.enumerate():
                    if thread.name == "runner-checkpoint":
                        thread.join()
                run.log(stray=Image(state.x))
                os.kill(os.getpid(), signal.SIGKILL)
        run.log(last=Image(state.x))
"""


@pytest.fixture
def painter(project):
    project.experiment("painter", CODE, "steps: 7\ncheckpoint: {every_steps: 3}")
    return project


@pytest.fixture
def run(tmp_path):
    with Run(tmp_path / "run") as opened:
        yield opened


def media(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in (folder / "media").rglob("*")}


def stored(run, value):
    """What `run.log` wrote for a value."""
    path = run.dir / run.log(x=value)["x"]["path"]
    return json.loads(path.read_text()) if path.suffix == ".json" else np.array(PIL.Image.open(path))


@pytest.mark.slow
def test_a_killed_run_and_a_child_have_the_media_of_an_unstopped_run(painter):
    painter.run("+exp=painter", "directory.root=whole")
    whole = painter.only_run("whole")
    painter.run("+exp=painter", env={"KILL": 4}, code=-9)
    folder = painter.only_run()
    assert list(folder.glob("media/stray/*.png"))
    assert "not exact" not in painter.run("+exp=painter").text
    assert media(folder) == media(whole) and rows(folder) == rows(whole)

    painter.run("+exp=painter", "steps=4", "directory.root=short")
    painter.run(f"resume='{painter.only_run('short')}'", "steps=7", "directory.root=child")
    painter.run("rm", "short", "--yes")
    assert media(painter.only_run("child")) == media(whole)

    logged = load_run(folder).media
    assert {name: len(each) for name, each in logged.items()} == {"first": 1, "samples": 7, "../w/0": 7, "last": 1}
    assert [each["step"] for each in logged["samples"]] == list(range(7))
    assert {each["path"] for name in logged for each in logged[name]} == set(folder.glob("media/*/*"))


@pytest.mark.slow
def test_overwrite_replaces_the_media_and_eval_leaves_them(painter):
    painter.run("+exp=painter", "directory=named")
    folder = painter.only_run()
    own = painter.write(folder / "media/samples/mine.png", "kept")
    painter.run("+exp=painter", "directory=named", "steps=2", "overwrite=true")
    assert len(list(folder.glob("media/samples/*"))) == 3 and own.read_text() == "kept"
    before = media(folder)
    metrics = json.loads(painter.run("eval", folder, "--checkpoint", "latest", "--json").out)["metrics"]
    assert media(folder) == before
    assert (folder / metrics["last"]["path"]).read_bytes() == load_run(folder).media["last"][0]["path"].read_bytes()


@pytest.mark.slow
def test_two_ranks_write_one_file_for_each_row(painter):
    run_ranks(painter, 2, "+exp=painter")
    folder = painter.only_run()
    paths = [each["path"] for logged in load_run(folder).media.values() for each in logged]
    assert len(paths) == 16 and set(paths) == set(folder.glob("media/*/*"))


def test_tensors_arrays_and_pil_images_give_the_same_pixels(run):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [Image(pixels), Image(tensor), Image((tensor / 255).requires_grad_()), PIL.Image.fromarray(pixels)]
    for form in [*forms, Image(tensor / 127.5 - 1, value_range=(-1, 1))]:
        assert np.array_equal(stored(run, form), pixels)
    assert torch.equal(run.load(run.save("a.png", tensor).name), tensor)


def test_values_outside_0_to_1_are_stretched_and_nan_is_black(run):
    values = torch.tensor([[-2, 0, 2, math.nan, math.inf]], dtype=torch.bfloat16)
    assert stored(run, Image(values)).tolist() == [[0, 128, 255, 0, 255]]


def test_a_batch_becomes_a_grid(run):
    batch = torch.arange(5, dtype=torch.uint8).view(5, 1, 1, 1).expand(5, 1, 2, 2)
    assert stored(run, Image(batch))[::3, ::3].tolist() == [[0, 1, 2], [3, 4, 128]]
    assert stored(run, Image(list(batch), columns=5)).shape == (2, 14)


def test_a_figure_is_logged_as_it_is_drawn(run):
    figure = pytest.importorskip("matplotlib.figure").Figure(figsize=(2, 1), dpi=50, facecolor="red")
    pixels = stored(run, figure)
    assert pixels.shape[:2] == (50, 100) and pixels[0, 0, :3].tolist() == [255, 0, 0]


def test_a_histogram_counts_every_value(run):
    values = torch.tensor([0, 1, 1, 4, math.nan, -math.inf], dtype=torch.float16)
    assert stored(run, Histogram(values, bins=2)) == {"edges": [0, 2, 4], "counts": [3, 1], "nonfinite": 2}
    assert stored(run, Histogram(torch.ones(3)))["counts"] == [3]
    assert sum(stored(run, Histogram(list(torch.nn.Linear(3, 2).parameters())))["counts"]) == 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(torch.zeros(7)), r"cannot show the shape \(7,\)"),
        (lambda: Image("cat.png"), "takes a tensor"),
        (lambda: Image([torch.zeros(2, 2), torch.zeros(3, 3)]), "must be alike"),
        (lambda: Image(torch.zeros(2, 2), value_range=(1, 0)), "a low and a high"),
        (lambda: Histogram("abc"), "real numbers"),
        (lambda: {"a": [Image(torch.zeros(2, 2))]}, "has media inside it"),
    ],
)
def test_what_cannot_be_shown_says_why(run, make, message):
    with pytest.raises(RunnerError, match=message):
        run.log(x=make())


def test_a_large_bare_tensor_gets_one_warning_and_is_stored_but_not_printed(project):
    code = """
        import torch

        def main(run):
            for _ in run.steps(3):
                run.log(w=torch.ones(40, 40), few=torch.ones(2))
    """
    project.experiment("bare", code)
    text = project.run("+exp=bare").text + project.run("show", project.only_run()).out
    assert text.count("runner.Histogram(w)") == 1 and "w=[1,600 values]" in text and "few=[1.0, 1.0]" in text
    assert len(text) < 5000 and np.shape(rows(project.only_run())[0]["w"]) == (40, 40)
