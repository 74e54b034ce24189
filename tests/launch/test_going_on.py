"""Child runs, `init_from` and `eval`: new uses of a stored run."""

import json
import math

import pytest
import torch
from project import assert_same, record, rows

TUNED = """
    import torch
    from torch.optim import lr_scheduler

    class Average:
        def __init__(self, decay):
            self.decay, self.count = decay, 0

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    def main(run):
        cfg, model = run.cfg, torch.nn.Linear(2, run.cfg.width)
        optimizer = getattr(torch.optim, cfg.kind)(model.parameters(), lr=cfg.lr, weight_decay=cfg.decay)
        scheduler = {
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, cfg.epochs),
            "linear": lambda: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / cfg.epochs),
            "warm": lambda: lr_scheduler.SequentialLR(optimizer, [
                lr_scheduler.LinearLR(optimizer, total_iters=2),
                lr_scheduler.CosineAnnealingLR(optimizer, cfg.epochs - 2),
            ], [2]),
            "none": list,
        }[cfg.schedule]()
        average = Average(cfg.ema)
        run.track(model=model, optimizer=optimizer, average=average, scheduler=scheduler)
        for epoch in run.epochs(cfg.epochs):
            group = optimizer.param_groups[0]
            run.log(lr=group["lr"], decay=group["weight_decay"], ema=average.decay, count=average.count)
            model(torch.randn(3, 2)).sum().backward()
            optimizer.step()
            average.count += 1
            if scheduler:
                scheduler.step()
"""
CONFIG = "epochs: 4\nbase: 0.1\nlr: ${base}\ndecay: 0.0\nema: 0.9\nkind: SGD\nschedule: none\nwidth: 2"


def child_of(project, first, then):
    project.experiment("x", TUNED, CONFIG)
    project.run("+exp=x", *first)
    parent = project.only_run()
    result = project.run(f"resume={parent}", *then)
    (child,) = set(project.runs()) - {parent}
    return result, rows(child)


def test_new_settings_are_applied_and_reach_every_key_that_refers_to_them(project):
    result, history = child_of(project, [], ["epochs=6", "base=0.5", "decay=0.1", "ema=0.5"])
    assert "lr: 0.1 -> 0.5" in result.out and "jumps from 0.1 to 0.5" in result.err
    assert history[3] == {"step": 3, "lr": 0.1, "decay": 0.0, "ema": 0.9, "count": 3}
    assert history[4] == {"step": 4, "lr": 0.5, "decay": 0.1, "ema": 0.5, "count": 4}


@pytest.mark.parametrize(
    ("first", "then", "rate"),
    [
        ("cosine", "base=0.1", lambda epoch: 0.05 * (1 + math.cos(math.pi * epoch / 8))),
        ("cosine", "base=0.2", lambda epoch: 0.1 * (1 + math.cos(math.pi * epoch / 8))),
        ("linear", "base=0.1", lambda epoch: 0.1 * (1 - epoch / 8)),
        ("cosine", "schedule=linear", lambda epoch: 0.1 * (1 - epoch / 8)),
        ("warm", "base=0.1", lambda epoch: 0.05 * (1 + math.cos(math.pi * (epoch - 2) / 6))),
    ],
)
def test_a_longer_schedule_applies_and_its_jump_is_printed(project, first, then, rate):
    result, history = child_of(project, [f"schedule={first}"], ["epochs=8", then])
    assert [row["lr"] for row in history[4:]] == pytest.approx([rate(epoch) for epoch in range(4, 8)])
    assert f"jumps from 0 to {rate(4):.6g}" in result.err


def test_what_cannot_be_applied_is_refused_and_leaves_no_child(project):
    project.experiment("x", TUNED, CONFIG)
    project.run("+exp=x")
    resume = f"resume={project.only_run()}"
    assert "train nothing" in project.refused(resume, "base=0.5")
    assert "saved by SGD, not Adam" in project.refused(resume, "epochs=6", "kind=Adam")
    assert "init_from=PATH" in project.refused(resume, "epochs=6", "width=3")
    assert "Did you mean epochs" in project.refused(resume, "epoch=6")
    assert "its own config" in project.refused(resume, "+exp=foo")


def test_a_learning_rate_edited_in_the_code_is_applied_by_code_current(subject):
    subject.run("+exp=subject", env={"STOP": "SIGTERM@0"}, code=143)
    subject.edit("experiments/subject.py", "lr=cfg.lr", "lr=0.5")
    subject.run("+exp=subject", "code=current")
    assert rows(subject.only_run())[0]["lr"] == 0.5 * 0.8


def test_a_resume_by_path_takes_other_options_of_the_runners_groups_as_the_same_run(subject):
    subject.run("+exp=subject", env={"STOP": "SIGTERM@3"}, code=143)
    folder = subject.only_run()
    result = subject.run(
        f"resume={record(folder)['id'][:6]}", "device=cpu", "checkpoint=best_and_latest", "exp=subject"
    )
    assert "Resuming at step 4" in result.out and subject.runs() == [folder]


STARTED = """
    import torch
    def main(run):
        nn = torch.nn
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 1), nn.Linear(1, 1))
        run.track(model=model)
        list(run.steps(1))
"""


def test_init_from_takes_a_runs_best_weights_or_a_plain_file_and_reports_the_rest(project, reference):
    project.experiment("x", STARTED)
    weights = torch.load(reference() / "checkpoints/best.pt")["model"]
    torch.save({f"module.{key}": value for key, value in weights.items()}, project.dir / "my weights,v=2.pt")
    for root, source in (("a", reference()), ("b", "./my weights,v=2.pt")):
        warned = project.run("+exp=x", f"init_from={source}", f"directory.root={root}").err
        assert "missing keys: 2.weight, 2.bias" in warned and "unexpected keys: 1.weight" in warned
        assert "another shape, left as they were: 3.weight" in warned
        assert_same(
            torch.load(project.only_run(root) / "checkpoints/latest.pt")["model"]["0.weight"], weights["0.weight"]
        )


def test_init_from_goes_to_the_model_even_if_another_module_is_tracked_first(project):
    code = """
        import torch
        def main(run):
            teacher, model = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
            run.track(teacher=teacher)
            run.track(model=model)
            return [teacher.weight.item() == 7, model.weight.item() == 7]
    """
    project.experiment("x", code)
    torch.save({"weight": torch.full((1, 1), 7.0)}, project.dir / "seven.pt")
    assert "result: [false, true]" in project.run("+exp=x", "init_from=seven.pt").out


def test_init_from_that_cannot_work_is_refused(project):
    project.experiment("x", STARTED)
    torch.save({"other": torch.ones(1)}, project.dir / "other.pt")
    torch.save(torch.nn.ReLU(), project.dir / "whole.pt")
    assert "does not exist" in project.refused("+exp=x", "init_from=absent.pt")
    assert "fits a module" in project.refused("+exp=x", "init_from=other.pt")
    assert "pickled" in project.refused("+exp=x", "init_from=whole.pt")


def test_eval_needs_only_the_folder_gives_the_old_score_and_changes_nothing(project):
    project.run("init")
    project.edit("experiments/foo.py", "_, (x, y) in run.enumerate(train)", "x, y in train")
    project.run("+exp=foo", "width=32", "epochs=9", "lr=0.2", "checkpoint.every_steps=1")
    folder = project.only_run()
    project.edit("experiments/foo.py", "argmax", "argmin")
    (project.dir / "configs/exp/foo.yaml").unlink()
    before, scores = project.files(), [row["val_acc"] for row in rows(folder)]

    def score(*arguments):
        return json.loads(project.run("eval", record(folder)["id"][:8], *arguments, "--json").out)["result"]

    assert score() == record(folder)["result"] == max(scores) != scores[-1]
    assert [score("--checkpoint", "latest"), score("--checkpoint", "8", "device=cpu")] == [scores[8], scores[7]]
    assert "Available: 8, 9, best, latest" in project.refused("eval", folder, "--checkpoint", "3")
    assert project.files() == before


def test_eval_of_the_stock_trainer_repeats_its_test(project):
    project.run("+exp=digits", "epochs=2")
    answer = json.loads(project.run("eval", project.only_run(), "--json").out)
    assert answer["result"] == answer["metrics"]["test_acc"] == record(project.only_run())["result"]
