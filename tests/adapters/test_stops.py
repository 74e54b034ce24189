"""An attached trainer that is stopped ends as one that was not."""

import pytest
from attached import alone, attempt, beside, events, stop_and_compare, with_script
from project import record, rows

pytestmark = pytest.mark.slow
LIBRARIES = ["lightning", "hugging_face", "accelerate"]
BATCHES, KILLED = 10, (1, 4, 7, 10, "end")


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_stop_at_every_batch_changes_nothing(project, library):
    attempt(whole := beside(with_script(project, library), "whole"))
    stops = [f"{'SIGKILL' if n in KILLED else 'SIGTERM'}@{n}" for n in (*range(1, BATCHES + 1), "end")]
    assert any("The resume is proved" in text for text in stop_and_compare(project, stops, whole=whole))
    assert {"loss", "eval_loss"} <= {name.removesuffix("_step") for row in rows(whole.only_run()) for name in row}


@pytest.mark.parametrize(("library", "batch"), [("lightning", 6), ("hugging_face", 6)])
def test_a_resume_calls_only_the_hooks_of_the_batch_that_it_does_again(project, library, batch):
    attempt(whole := beside(with_script(project, library), "whole"))
    stop_and_compare(project, [f"SIGTERM@{batch}"], whole=whole)
    more = events(project) - events(whole)
    assert not events(whole) - events(project) and set(more.values()) <= {1}
    assert not [name for name in more if "epoch_start" in name or "epoch_begin" in name], more


@pytest.mark.parametrize(
    ("library", "overrides", "stops"),
    [
        ("lightning", "form=manual", "SIGTERM@3 SIGKILL@8"),
        ("lightning", "form=early epochs=9", "SIGTERM@4 SIGKILL@end"),
        ("lightning", "form=combined", "SIGTERM@2 SIGTERM@3 SIGKILL@9"),
        ("lightning", "form=reloaded epochs=3", "SIGTERM@7 SIGKILL@14"),
        ("lightning", "form=folds", "SIGTERM@7 SIGTERM@end SIGTERM@2 SIGKILL@end"),
        ("lightning", "stream=true max_steps=5", "SIGTERM@4 SIGTERM@5 SIGKILL@8 SIGKILL@end"),
        ("hugging_face", "form=peft", "SIGTERM@3 SIGKILL@9"),
        ("hugging_face", "form=early epochs=9", "SIGTERM@6 SIGKILL@end"),
        ("hugging_face", "stream=true max_steps=7", "SIGTERM@3 SIGTERM@5 SIGKILL@9"),
        ("accelerate", "form=zipped", "SIGTERM@3 SIGKILL@9"),
        ("accelerate", "max_steps=5", "SIGTERM@7 SIGTERM@9 SIGKILL@end"),
        ("accelerate", "form=skipping", "SIGTERM@1 SIGKILL@6"),
        ("accelerate", "form=ours", "SIGTERM@3 SIGKILL@9"),
        ("accelerate", "stream=true", "SIGTERM@3 SIGKILL@9"),
    ],
)
def test_other_ways_to_train(project, library, overrides, stops):
    stop_and_compare(with_script(project, library), stops.split(), *overrides.split())
    if library == "accelerate":
        assert record(project.only_run())["result"]["updates"] == (
            5 if overrides in ("max_steps=5", "form=skipping") else 6
        )


def test_pytorch_lightning_is_taken_too_and_the_function_need_not_take_the_run(project):
    for each in (with_script(project, "lightning"), whole := beside(project, "whole")):
        each.edit(each.script, "def train(cfg, run):", "import runner\n\n\ndef train(cfg):\n    run = None")
        each.edit(each.script, "    if run:\n        run.attach(trainer)", "    runner.attach(trainer)")
    attempt(whole, PACKAGE="pytorch_lightning")
    (text,) = stop_and_compare(project, ["SIGTERM@3"], whole=whole, PACKAGE="pytorch_lightning")
    assert "Resuming at step 3" in text


@pytest.mark.parametrize(("library", "stream"), [*((each, False) for each in LIBRARIES), ("accelerate", True)])
def test_two_ranks(project, library, stream):
    stop_and_compare(with_script(project, library), ["SIGTERM@1", "SIGKILL@5"], f"stream={stream}", ranks=2)
    result = record(project.only_run())["result"]
    assert library == "lightning" or result.get("samples", result.get("eval_samples")) == 7  # No padding is scored.


@pytest.mark.parametrize("library", LIBRARIES)
def test_on_fixed_data_the_result_is_that_of_the_library_alone(project, library):
    attempt(with_script(project, library), "augments=false")
    assert record(project.only_run())["result"] == alone(project, "augments=false")


@pytest.mark.parametrize("form", ["latest", "numbered"])
def test_accelerates_own_checkpoints_neither_disturb_a_resume_nor_get_lost(project, form):
    stop_and_compare(
        with_script(project, "accelerate"), ["SIGTERM@7", "SIGKILL@11", "SIGKILL@end"], f"form={form}", "epochs=3"
    )
    ours, theirs = (
        sorted(str(file.relative_to(top)) for file in top.rglob("optimizer.bin"))
        for top in (project.dir, project.dir.parent / "whole/project")
    )
    assert ours == theirs and len(ours) == (3 if form == "latest" else 2)


def test_a_script_that_also_resumes_by_hand_is_refused(project):
    attempt(with_script(project, "accelerate"), "form=by_hand", "epochs=4", STOP="SIGTERM@7", code=143)
    assert "epoch was 0 in this round" in attempt(project, "form=by_hand", "epochs=4", code=2).err
