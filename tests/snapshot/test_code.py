"""The copy of the code in a run, and what happens when the project's code changes."""

import json

import pytest
from project import record, rows, wait_for

MAIN = """
    import os, pathlib, time
    from tools import amounts

    class Data:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            from tools.late import EXTRA
            return amounts.AMOUNT + EXTRA

    def main(run):
        while "WAIT" in os.environ and not os.path.exists("go"):
            open("held", "w"), time.sleep(0.02)
        state = run.state(total=0)
        loader = run.loader("data", Data(), 1, num_workers=1, multiprocessing_context=os.environ.get("START"))
        for step in run.steps(4):
            state.total += int(loader.next())
            run.log(total=state.total)
            if step == 1 and "STOP" in os.environ:
                os.kill(os.getpid(), 15)
        beside = pathlib.Path(amounts.__file__).with_name("beside.txt")
        return [state.total, amounts.AMOUNT, beside.read_text()]
"""


@pytest.fixture
def coded(project):
    project.experiment("x", MAIN)
    project.write("tools/__init__.py", "")
    project.write("tools/amounts.py", "AMOUNT = 1")
    project.write("tools/late.py", "EXTRA = 10")
    project.write("tools/unused.py", "")
    project.write("tools/beside.txt", "data")
    return project


def copied(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_the_project_is_copied_but_never_data_venvs_or_other_runs(coded):
    for name in ("env/pyvenv.cfg", "env/bin/tool.py", ".hidden/a.py", "data/train.csv", "old/a.py"):
        coded.write(name, "")
    coded.run("+exp=x", "seed=1", "directory=named")
    coded.run("+exp=x", "directory.root=out", "snapshot.exclude=[old]")
    tools = [f"tools/{name}.py" for name in ("__init__", "amounts", "late", "unused")]
    assert copied(coded.only_run("out") / "code") == ["configs/exp/x.yaml", "experiments/x.py", *tools]


@pytest.mark.parametrize(("option", "files"), [("script", ["experiments/x.py"]), ("none", [])])
def test_smaller_snapshots_still_notice_an_edit(coded, option, files):
    coded.run("+exp=x", f"snapshot={option}", env={"STOP": 1}, code=143)
    assert copied(coded.only_run() / "code") == files
    coded.edit("tools/amounts.py", "1", "2")
    assert "no copy of tools/amounts.py" in coded.refused("+exp=x", f"snapshot={option}", "code=saved")


@pytest.mark.parametrize("edited", ["amounts", "late"])
def test_an_edit_to_imported_code_is_refused_even_if_only_a_worker_imported_it(coded, edited):
    coded.run("+exp=x", env={"STOP": 1}, code=143)
    coded.edit(f"tools/{edited}.py", "1", "2")
    coded.write("tools/unused.py", "changed = True")
    message = coded.refused("+exp=x")
    assert f"has changed since: tools/{edited}.py\n" in message
    assert all(way in message for way in ("code=saved", "code=current", "overwrite=true"))


def test_an_edit_to_a_file_that_was_never_imported_blocks_nothing(coded):
    coded.run("+exp=x", env={"STOP": 1}, code=143)
    coded.write("tools/unused.py", "changed = True")
    assert "Resuming" in coded.run("+exp=x").out


@pytest.mark.parametrize(("how", "start"), [("code=saved", "fork"), ("resume=latest", "spawn")])
@pytest.mark.slow
def test_the_saved_code_really_runs_in_workers_too(coded, how, start):
    coded.run("+exp=x", env={"STOP": 1}, code=143)
    coded.edit("tools/amounts.py", "1", "2")
    (coded.dir / "tools/late.py").unlink()
    coded.run("+exp=x", how, env={"START": start}, fresh=start == "spawn")
    assert record(coded.only_run())["result"] == [44, 1, "data"]


def test_code_current_goes_on_with_the_edit_and_keeps_both_versions(coded):
    coded.run("+exp=x", env={"STOP": 1}, code=143)
    coded.edit("tools/amounts.py", "1", "2")
    coded.run("+exp=x", "code=current")
    folder = coded.only_run()
    assert [row["total"] for row in rows(folder)] == [11, 22, 34, 46]
    assert [(folder / name / "tools/amounts.py").read_text() for name in ("code-1", "code")] == [
        "AMOUNT = 1",
        "AMOUNT = 2",
    ]
    assert "finished already" in coded.run("+exp=x").out


def test_a_finished_run_with_changed_code_is_refused_and_evaluates_with_the_old_code(coded):
    coded.run("+exp=x")
    coded.edit("tools/amounts.py", "1", "2")
    assert "has changed since" in coded.refused("+exp=x")
    before = coded.files()
    assert json.loads(coded.run("eval", coded.only_run(), "--json").out)["result"] == [44, 1, "data"]
    assert json.loads(coded.run("eval", coded.only_run(), "code=current", "--json").out)["result"] == [44, 2, "data"]
    assert coded.files() == before


def test_an_edit_made_while_the_run_goes_on_does_not_reach_it(coded):
    process = coded.start("+exp=x", env={"WAIT": 1})
    wait_for((coded.dir / "held").exists)
    coded.edit("tools/late.py", "10", "99")
    (coded.dir / "go").touch()
    assert process.wait().code == 0 and record(coded.only_run())["result"][0] == 44


def test_a_run_that_failed_before_its_first_checkpoint_starts_again_with_todays_code(coded):
    coded.write("tools/amounts.py", "AMOUNT = 1 / 0")
    assert "ZeroDivisionError" in coded.run("+exp=x", code=1).err
    coded.write("tools/amounts.py", "AMOUNT = 3")
    coded.run("+exp=x")
    assert record(coded.only_run())["result"][0] == 52
    assert "ZeroDivisionError" in (coded.only_run() / "run.log").read_text()


def test_a_huge_source_file_gets_a_quick_answer(coded):
    with open(coded.dir / "tools/table.py", "wb") as file:
        file.truncate(5 * 2**30)
    result = coded.run("+exp=x", code=2)
    assert "tools/table.py has 5120 MiB" in result.err and not (coded.dir / "runs").exists()
    coded.run("+exp=x", "snapshot.exclude=[tools/table.py]")
