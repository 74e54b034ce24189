"""The `seeding` options' switches, and what is said of an operation that has no deterministic kernel."""

import pytest
from project import record

SWITCHES = """
    import os, torch

    def main(run):
        compiler = torch._inductor.config.deterministic
        return [torch.get_deterministic_debug_mode(), os.environ.get("FLASH_ATTENTION_DETERMINISTIC"), compiler]
"""
PUT = """
    import warnings, torch

    def main(run):
        for step in run.steps(3):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            torch.nn.functional.max_unpool1d(torch.ones(1, 1, 1), torch.zeros(1, 1, 1).long(), 2)
            warnings.simplefilter("default")
        warnings.warn("one of my own")
"""


@pytest.mark.parametrize(
    ("seeding", "expected"), [("exact", [2, "1", True]), ("warn", [1, "1", True]), ("fast", [0, None, False])]
)
def test_a_job_whose_launcher_imported_the_compiler_has_every_switch_set(project, monkeypatch, seeding, expected):
    for name in ("FLASH_ATTENTION_DETERMINISTIC", "TORCHINDUCTOR_DETERMINISTIC"):
        monkeypatch.delenv(name, raising=False)
    project.experiment("x", SWITCHES)
    # The harness may have imported the compiler with the variable set.
    project.write("configs/__init__.py", "from torch._inductor import config\nconfig.deterministic = False")
    project.run("-m", "+exp=x", f"seeding={seeding}")
    assert record(project.only_run())["result"] == expected


def test_the_error_names_the_operation_the_line_the_rewrite_and_both_options(project):
    project.experiment("x", PUT)
    advice = project.run("+exp=x", code=1).err.partition("torch cannot run put_ deterministically")[2]
    for part in ("experiments/x.py, line 5: torch.zeros(2).put_(", "index_put_", "seeding=warn", "seeding=fast"):
        assert part in advice
    assert record(project.only_run())["error"]["reason"] is None


def test_warn_gives_one_warning_for_each_operation_and_is_a_run_of_its_own(project):
    project.experiment("x", PUT)
    said = project.run("+exp=x", "seeding=warn").err
    assert said.count("put_ is not deterministic") == 1 and said.count("is not deterministic") == 2
    assert "experiments/x.py, line 6" in said and "one of my own" in said and "warn_only" not in said
    assert record(project.only_run())["inexact"][0].startswith("put_ is not deterministic")
    project.run("+exp=x", "seeding=fast")
    assert len(project.runs()) == 2


def test_the_operation_is_named_in_the_compilers_error_too(project):
    wrapped = """
        import torch

        def main(run):
            try:
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            except RuntimeError as error:
                message = f"Dynamo failed to run FX node with fake tensors: got {error!r}"
            raise RuntimeError(message)
    """
    project.experiment("x", wrapped)
    assert "torch cannot run put_ deterministically" in project.run("+exp=x", code=1).err
