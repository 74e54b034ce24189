"""Which state counts as the best, and which result as the run's."""

import pytest
from project import record, rows, run_ranks


def assert_result_stopped_or_not(project, result, stops):
    assert f"result: {result}" in project.run("+exp=x").out
    for stop in stops:
        project.run("+exp=x", "seed=1", env={"STOP": stop}, code=75)
    resumed = project.run("+exp=x", "seed=1")
    assert f"result: {result}" in resumed.out and "not exact" not in resumed.err


FOLDS = """
    import os, torch
    def main(run):
        scores = []
        run.track(scores=scores)
        for fold in {folds}:
            model = torch.nn.Linear(1, 1)
            model.bias.data.fill_(100 * fold)
            run.track(model=model{optimizer})
            for step in run.steps(3):
                model.bias.data += 1
                run.log(val_acc=-fold - abs(step - 1))
                if os.environ.get("STOP") == f"{{fold}} {{step}}":
                    run.stop()
            run.load_best()
            scores.append(model.bias.item())
        return scores
"""


@pytest.mark.parametrize(
    ("folds", "optimizer"), [("range(3)", ""), ("run.epochs(3)", ", optimizer=torch.optim.SGD(model.parameters())")]
)
def test_each_new_model_has_a_best_of_its_own(project, folds, optimizer):
    project.experiment("x", FOLDS.format(folds=folds, optimizer=optimizer), "checkpoint: {monitor: val_acc}")
    assert_result_stopped_or_not(project, [2.0, 102.0, 202.0], stops=("1 0", "2 1"))


PHASES = """
    import os, torch
    def main(run):
        first, second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        first.bias.data.fill_(0), second.bias.data.fill_(100)
        run.track(first=first, second=second)
        model = first
        for phase in range(2):
            for step in run.steps(3):
                model.bias.data += 1
                run.log(val_acc=-phase - abs(step - 1))
                if os.environ.get("STOP") == f"{{phase}} {{step}}":
                    run.stop()
            last = model.bias.item()
            run.load_best()
            if phase == 0:
                {between}
        return model.bias.item()
"""


@pytest.mark.parametrize(
    ("between", "best"),
    [
        ("model = second", 102.0),
        ("model.bias.data.fill_(50)", 52.0),
        ("pass", 2.0),
        ("model.bias.data.fill_(last)", 2.0),
    ],
)
def test_a_phase_keeps_the_earlier_best_only_if_it_goes_on_with_those_weights(project, between, best):
    project.experiment("x", PHASES.format(between=between), "checkpoint: {monitor: val_acc}")
    assert_result_stopped_or_not(project, best, stops=("0 2", "1 0", "1 2"))


ROUNDS = """
    import os, torch
    def main(run):
        model, state = torch.nn.Linear(1, 1), run.state(scores=[], last=0.0)
        model.bias.data.fill_(0)
        average = torch.nn.Linear(1, 1).requires_grad_(False)
        run.track(model=model, average=average)
        for fold in run.epochs(3):
            {above}
            for step in run.steps(3):
                model.bias.data += 1
                {inside}
                if os.environ.get("STOP") == f"{{fold}} {{step}}":
                    run.stop()
            {scored}
            run.load_best()
            for batch in run.steps(2):
                if os.environ.get("STOP") == f"{{fold}} test":
                    run.stop()
            state.scores.append(model.bias.item())
            {below}
            if os.environ.get("STOP") == f"{{fold}} end":
                run.stop()
        return state.scores
"""
INSIDE = "run.log(val_acc=-fold - abs(step - 1))"
REFIT = "for step in run.steps(2): model.bias.data += 1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("above", "inside", "scored", "below", "scores"),
    [
        ("model.bias.data.fill_(100 * fold)", INSIDE, "", "", [2.0, 102.0, 202.0]),
        ("", INSIDE, "", "model.bias.data *= 10", [2.0, 22.0, 222.0]),
        ("model.bias.data.fill_(100 * fold)", "", "run.log(val_acc=-fold)", "", [3.0, 103.0, 203.0]),
        ("model.bias.data.fill_(100 * fold)", INSIDE, "", REFIT, [2.0, 102.0, 202.0]),
        ("", INSIDE, "", "average.load_state_dict(model.state_dict())", [2.0, 2.0, 2.0]),
        ("", INSIDE, "state.last = model.bias.item()", "model.bias.data.fill_(state.last)", [2.0, 2.0, 2.0]),
    ],
    ids=["reset", "pruned", "scored outside", "refitted", "rolled back", "looked at"],
)
def test_a_round_keeps_the_earlier_best_only_if_it_goes_on_with_it(project, above, inside, scored, below, scores):
    code = ROUNDS.format(above=above, inside=inside, scored=scored, below=below)
    project.experiment("x", code, "checkpoint: {monitor: val_acc}")
    assert_result_stopped_or_not(project, scores, stops=("0 end", "1 0", "1 test"))


PLAIN = """
    import torch
    def main(run):
        model, scores = torch.nn.Linear(1, 1), []
        run.track(model=model)
        for fold in range(2):
            model.bias.data.fill_(100 * fold)
            for epoch in range(3):
                for step in run.steps(1):
                    model.bias.data += 1
                run.log(val_acc=-fold - abs(epoch - 1))
            run.load_best()
            scores.append(model.bias.item())
        return scores
"""


def test_folds_of_plain_epochs_have_their_own_best_and_say_so(project):
    project.experiment("x", PLAIN, "checkpoint: {monitor: val_acc}")
    out = project.run("+exp=x").out
    assert "result: [2.0, 102.0]" in out and out.count("The best starts afresh") == 1


def test_each_round_has_its_own_best_on_two_ranks(project):
    code = ROUNDS.format(above="model.bias.data.fill_(100 * fold)", inside=INSIDE, scored="", below="")
    project.experiment("x", code, "checkpoint: {monitor: val_acc}")
    run_ranks(project, 2, "+exp=x")
    assert record(project.only_run())["result"] == [2.0, 102.0, 202.0]


RESET = """
    import copy, os, torch
    def main(run):
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 1))
        model.register_buffer("fold", torch.tensor(0))
        start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.01)
        state = run.state(given=[])
        run.track(model=model, optimizer=optimizer)
        for fold in {folds}(2):
            {change}
            model.fold.fill_(fold)
            for epoch in {epochs}(3):
                for step in {steps}(1):
                    optimizer.zero_grad()
                    model(torch.ones(4, 8)).square().mean().backward()
                    optimizer.step()
                run.log(val_acc=-fold - epoch)
                if {when}:
                    run.load_best()
                    state.given.append(model.fold.item())
                if os.environ.get("STOP") == f"{{fold}} {{epoch}}":
                    run.stop()
        run.load_best()
        return [*state.given, model.fold.item()]
"""
ANEW, REWOUND = "for layer in model: layer.reset_parameters()", "model.load_state_dict(start)"
NOISE = "for p in model.parameters(): p.data += 0.01 * torch.randn_like(p)"
OWN_ROLLBACK = """if fold:
                good = copy.deepcopy(model.state_dict())
                optimizer.step()
                for p in model.parameters(): p.data.normal_(std=100)
                run.log(val_acc=-9)
                model.load_state_dict(good)"""
PLATEAU = "(fold, epoch) == (1, 2)"


def write_folds(project, change, when, folds="run.epochs", epochs="run.epochs", steps="range"):
    code = RESET.format(change=change, when=when, folds=folds, epochs=epochs, steps=steps)
    project.experiment("x", code, "checkpoint: {monitor: val_acc}")


@pytest.mark.parametrize(
    ("change", "when", "loops", "stop"),
    [
        (f"{REWOUND}; run.log(val_acc=-9)", PLATEAU, {}, "1 0"),
        (REWOUND, "epoch == 2", {"epochs": "range"}, "0 2"),
        (ANEW, PLATEAU, {"folds": "range", "epochs": "range", "steps": "run.steps"}, "1 0"),
    ],
    ids=["scored before it trains", "plain epochs", "plain folds and epochs"],
)
def test_a_fold_that_reset_its_model_is_not_given_an_earlier_folds(project, change, when, loops, stop):
    write_folds(project, change, when, **loops)
    assert "before the model was reset" in project.run("+exp=x", code=1).err
    project.run("+exp=x", "seed=1", env={"STOP": stop}, code=75)
    assert "before the model was reset" in project.run("+exp=x", "seed=1", code=1).err


@pytest.mark.parametrize(
    ("change", "when", "given"),
    [(NOISE, PLATEAU, [0, 0]), (OWN_ROLLBACK, PLATEAU, [0, 0]), (ANEW, "False", [0])],
    ids=["noise", "a copy after a divergence", "the best of all restarts"],
)
def test_load_best_goes_back_past_what_is_no_new_fold(project, change, when, given):
    write_folds(project, change, when)
    assert f"result: {given}" in project.run("+exp=x").out


LAYERWISE = """
    import torch
    def main(run):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        run.track(model=model)
        for layer in run.epochs(2):
            optimizer = torch.optim.SGD(model[layer].parameters(), lr=0.01)
            run.track(optimizer=optimizer)
            for step in run.steps(2):
                model(torch.ones(8)).sum().backward()
                optimizer.step()
            run.log(val_acc=-layer)
            if layer:
                run.load_best()
        return 1
"""


def test_an_optimizer_for_another_layer_is_no_reset(project):
    project.experiment("x", LAYERWISE, "checkpoint: {monitor: val_acc}")
    assert "result: 1" in project.run("+exp=x").out


def test_a_child_with_one_more_fold_gives_that_its_own_best(project):
    code = ROUNDS.format(above="model.bias.data.fill_(100 * fold)", inside=INSIDE, scored="", below="")
    code = code.replace("run.epochs(3)", "run.epochs(run.cfg.folds)")
    project.experiment("x", code, "folds: 2\ncheckpoint: {monitor: val_acc}")
    project.run("+exp=x")
    assert "result: [2.0, 102.0, 202.0]" in project.run(f"resume={project.only_run()}", "folds=3").out


SCORED = """
    import torch
    def main(run):
        model = torch.nn.Linear(1, 1)
        model.bias.data.fill_(0)
        run.track(model=model)
        for epoch in run.epochs(run.cfg.epochs):
            model.bias.data += 1
            run.log(loss=float(run.cfg.loss))
            if model.bias >= run.cfg.enough:
                break
        run.load_best()
        return model.bias.item()
"""
SETTINGS = "epochs: 6\nenough: 9\nloss: 1"


@pytest.mark.parametrize(
    ("overrides", "cause"), [([], "monitor is not set"), (["checkpoint.monitor=loss", "loss=nan"], "no finite loss")]
)
def test_load_best_with_no_best_is_an_error_unless_none_was_to_be_kept(project, overrides, cause):
    project.experiment("x", SCORED, SETTINGS)
    error = project.run("+exp=x", *overrides, code=2).err
    assert cause in error and "checkpoint.keep_best=0" in error
    assert "result: 6.0" in project.run("+exp=x", *overrides, "checkpoint.keep_best=0").out


def test_a_longer_child_of_a_run_that_left_its_loop_by_break_ends_as_a_fresh_run(project):
    project.experiment("x", SCORED, f"{SETTINGS}\ncheckpoint: {{keep_best: 0}}")
    project.run("+exp=x", "enough=4")
    parent = project.only_run()
    longer = project.run(f"resume={parent}", "epochs=10", code=None)
    assert "result: 4.0" in longer.out if longer.code == 0 else "would train nothing" in longer.err
    before = set(project.runs())
    assert "result: 8.0" in project.run(f"resume={parent}", "epochs=10", "enough=8").out
    (child,) = set(project.runs()) - before
    assert [row["step"] for row in rows(child)] == list(range(8))


def test_a_finished_run_is_not_given_as_the_result_of_another_number_of_ranks(subject):
    command = ["+exp=subject", "length=5", "loader.num_workers=0"]
    subject.run(*command)
    assert "trained on 1 rank" in run_ranks(subject, 2, *command, codes=2)[0].err
    run_ranks(subject, 2, *command, "name=two")
    assert record(subject.only_run("runs/two"))["status"] == "finished"
    assert "trained on 2 rank" in subject.refused(*command, "name=two")
    assert "trained on 2 rank" in subject.run("-m", *command, "name=two", code=None).err
