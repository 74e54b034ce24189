"""What a run records of its data, of code from elsewhere and of packages, and what it does when they change."""

import json
import os
import shutil
from importlib import metadata

import pytest
from project import record, run_ranks, wait_for

MAIN = """
    import os, subprocess, time, torch
    from pathlib import Path

    class Data:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return float(Path("lazy.txt").read_text())

    def main(run):
        exec(os.environ.get("ABOVE", ""))
        amount = float(Path(os.environ.get("AMOUNT", "amount.txt")).read_text())
        model = torch.nn.Linear(1, 1)
        run.track(model=model)
        workers, start = int(os.environ.get("WORKERS", 0)), os.environ.get("START")
        loader = run.loader("data", Data(), 1, num_workers=workers, multiprocessing_context=start)
        for step in run.steps(4):
            model.bias.data += float(loader.next()) + amount * (step >= 2)
            run.log(bias=model.bias.item())
            exec(os.environ.get("INSIDE", ""))
            if step == 1 and "STOP" in os.environ:
                os.kill(os.getpid(), 15)
        exec(os.environ.get("BELOW", ""))
        return amount
"""
STOP = {"STOP": 1}
KILL = """
import threading
if step == 2:
    [thread.join() for thread in threading.enumerate() if thread.name == "runner-checkpoint"]
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def reader(project):
    project.experiment("x", MAIN, "data: null\nout: null\ncheckpoint: {keep_every: 1}")
    project.write("amount.txt", "1")
    project.write("lazy.txt", "1")
    return project


def changed(message):
    return message.partition("have changed since: ")[2].partition("\n")[0].split(", ")


def test_changed_data_is_refused_until_the_command_chooses(reader):
    for name in ("set/a", "set/deep/b", "set/gone", "images/a"):
        reader.write(name, "1")
    command, env = ("+exp=x", "data=set"), {"WORKERS": 1, "ABOVE": "os.listdir('images')"}
    reader.run(*command, env=env | STOP, code=143)
    for name in ("amount.txt", "lazy.txt", "set/deep/b", "images/b", "unread.txt"):
        reader.write(name, "2")
    (reader.dir / "set/gone").unlink()
    assert changed(reader.refused(*command)) == ["amount.txt", "images/", "lazy.txt", "set/", "set/deep/b and 1 more"]
    assert "is not possible" in reader.refused("resume=latest")
    reader.run(*command, "code=current", env=env)
    assert "amount.txt" in record(reader.only_run())["inexact"][0]
    assert "finished already" in reader.run(*command).out


def test_a_finished_run_gives_its_result_for_other_data_only_when_asked(reader):
    reader.run("+exp=x")
    reader.write("amount.txt", "2")
    (reader.dir / "lazy.txt").rename(reader.dir / "away.txt")
    assert changed(reader.refused("+exp=x")) == ["amount.txt"]
    assert "result: 1.0" in reader.run("+exp=x", "code=saved").out
    assert "before the change to amount.txt" in reader.run("+exp=x", "code=current").text
    (reader.dir / "away.txt").rename(reader.dir / "lazy.txt")
    assert "result: 2.0" in reader.run("+exp=x", "overwrite=true").out
    assert "finished already" in reader.run("+exp=x").out


def test_the_record_survives_a_kill_and_a_copy_of_the_project(reader):
    reader.write("../beside/a.bin", "1")
    command = "+exp=x", "data=../beside"
    reader.run(*command, env={"INSIDE": KILL}, code=-9)
    old = reader.dir
    for name in ("project", "beside"):
        shutil.copytree(old.parent / name, old.parent / "copy" / name, copy_function=shutil.copyfile)
    reader.dir = old.parent / "copy/project"
    (old / "amount.txt").write_text("3")
    reader.write("../beside/a.bin", "2")
    assert changed(reader.refused(*command)) == ["../beside/a.bin"]
    reader.write("../beside/a.bin", "1")
    assert "Resuming" in reader.run(*command).out and not record(reader.only_run()).get("inexact")


def test_outputs_and_caches_are_no_inputs(reader, tmp_path):
    for name in ("out/old.txt", "tally.txt", "mine.pt", "by_program.txt", "../home/.cache/lib/a", ".git/HEAD"):
        reader.write(name, "1")
    above = """if True:
        [Path(name).expanduser().read_bytes() for name in ("tally.txt", "mine.pt", "~/.cache/lib/a", ".git/HEAD")]
        Path("/proc/uptime").read_text(), Path(__file__).read_text(), os.listdir(".")
        torch.save(time.time(), "mine.pt"), open("tally.txt", "a").write("1"), Path("out/new.txt").write_text("1")
        subprocess.run("date +%N | tee made.txt > by_program.txt", shell=True), Path("made.txt").read_text()
    """
    command = "+exp=x", "out=[out,by_program.txt,experiments,.,/]"
    env = {"HOME": tmp_path / "home", "ABOVE": above}
    reader.run(*command, env=env | STOP, code=143)
    for name in ("out/old.txt", "out/more.txt", "made.txt", "../home/.cache/lib/a", ".git/HEAD", "experiments/y.py"):
        reader.write(name, "22")
    reader.edit("experiments/x.py", "class Data:", "class Data:  # A comment.")
    assert "Resuming" in reader.run(*command, env=env).out and not record(reader.only_run()).get("inexact")


def test_a_folder_that_runs_write_to_at_their_end_is_no_input(reader):
    reader.write("out/old.txt", "1")
    env = {"BELOW": "Path(f'out/{run.cfg.seed}.txt').write_text('1')"}
    reader.run("+exp=x", "out=out", env=env | STOP, code=143)
    reader.run("+exp=x", "out=out", "seed=1", env=env)
    assert "Resuming" in reader.run("+exp=x", "out=out", env=env).out


def test_data_that_is_edited_while_the_run_goes_on_is_refused(reader):
    wait = "open('held', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    process = reader.start("+exp=x", env={"INSIDE": wait} | STOP)
    wait_for((reader.dir / "held").exists)
    reader.write("amount.txt", "2"), reader.write("go", "")
    assert process.wait().code == 143 and changed(reader.refused("+exp=x")) == ["amount.txt"]


def test_outside_code_is_refused_and_a_new_release_is_marked_before_the_loop(reader):
    library = reader.write("../lib/helper.py", "RATE = 1")
    reader.write("../lib/shipped/__init__.py", "")
    reader.write("../lib/some_release-1.0.dist-info/METADATA", "Name: some-release\nVersion: 1.0\n")
    reader.write("../lib/some_release-1.0.dist-info/RECORD", "shipped/__init__.py,,\n")
    reader.edit("experiments/x.py", "import os,", "import sys; sys.path.append('../lib'); import helper, shipped, os,")
    reader.run("+exp=x", env=STOP, code=143)
    library.write_text("RATE = 2")
    assert changed(reader.refused("+exp=x")) == ["../lib/helper.py"]
    library.write_text("RATE = 1  # A comment.")
    reader.write("../lib/shipped/__init__.py", "NEW = True")
    reader.edit("../lib/some_release-1.0.dist-info/METADATA", "1.0", "1.1")
    reader.run("+exp=x", env={"ABOVE": "os._exit(9)"}, code=9)
    assert "some-release 1.0 -> 1.1" in record(reader.only_run())["inexact"][0]


def test_jobs_record_the_releases_that_they_run_though_these_are_upgraded_during_the_sweep(project):
    for module, name in (("sitecustomize", "early"), ("late", "late")):
        project.write(f"../lib/{module}.py", "")
        project.write(f"../lib/{name}-1.dist-info/RECORD", f"{module}.py,,\n")
        project.write(f"../lib/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    upgrade = """
        import late, pathlib

        def main(run):
            for old in list(pathlib.Path("../lib").glob("*-1.dist-info")):
                (old / "METADATA").write_text((old / "METADATA").read_text().replace("1", "2"))
                old.rename(old.with_name(old.name.replace("1", "2")))
    """
    project.experiment("x", upgrade)
    path = os.pathsep.join([str(project.dir.parent / "lib"), os.environ.get("PYTHONPATH", "")])
    project.run("-m", "+exp=x", "seed=0,1", "hydra.launcher.n_jobs=1", env={"PYTHONPATH": path}, fresh=True)
    lines = [map(json.loads, (run / ".inputs.jsonl").read_text().splitlines()) for run in project.runs()]
    versions = [{line["name"]: line.get("digest") for line in each} for each in lines]
    assert [(each["early"], each["late"]) for each in versions] == [("1", "1"), ("1", "2")]
    assert all(each["torch"] == metadata.version("torch") for each in versions)


def test_the_record_holds_no_secret(reader):
    reader.write("vault/hunter2hunter2.txt", "1")
    reader.write(".env", "KEY=hunter2hunter2")
    env = {"KEY": "hunter2hunter2", "ABOVE": "open('.env').read()", "AMOUNT": "vault/hunter2hunter2.txt"}
    reader.run("+exp=x", "+key=${secret:KEY}", "data=vault", env=env | STOP, code=143)
    assert not [path for path in reader.only_run().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    reader.write("vault/hunter2hunter2.txt", "2"), reader.write(".env", "KEY=rotated")
    assert changed(reader.refused("resume=latest", env=env)) == ["vault/<secret:KEY>.txt"]


def test_a_child_takes_over_the_record_and_damage_to_it_is_refused(reader):
    reader.run("+exp=x", env=STOP, code=143)
    parent = reader.only_run()
    reader.run(f"resume={parent}", "out=other", env={"ABOVE": "os.kill(os.getpid(), 15)"}, code=143)
    (child,) = set(reader.runs()) - {parent}
    reader.write("lazy.txt", "2")
    assert changed(reader.refused(f"resume={child}")) == ["lazy.txt"]
    os.truncate(parent / ".inputs.jsonl", 50)
    assert "is damaged" in reader.refused("+exp=x")


def test_show_and_compare_tell_runs_on_different_data_apart(reader):
    reader.run("+exp=x", "directory.root=runs/a")
    reader.run("+exp=x", "directory.root=runs/a", "seed=1")
    reader.write("amount.txt", "3")
    reader.run("+exp=x", "directory.root=runs/b")
    reader.write("other.txt", "8")
    reader.run("+exp=x", "directory.root=runs/c", env={"AMOUNT": "other.txt"})
    first, second = (next((reader.dir / "runs" / root).glob("x/default-*")) for root in "ab")
    about = json.loads(reader.run("show", first, second, "--json").out)
    assert list(about["inputs"]) == ["amount.txt"]
    assert about["metrics"] == {"step": 2, "names": ["bias"], "same_at": 1}
    assert about["weights"] == {"step": 3, "names": ["model.bias"], "same_at": 2}
    assert "The weights first differ at step 3: model.bias." in reader.run("show", first, second).out
    apart = reader.run("compare", "--json")
    assert [(row["n"], row["mean"]) for row in json.loads(apart.out)] == [(2, 1), (1, 3), (1, 8)]
    assert "versions of amount.txt" in apart.err and "older repeat" not in apart.err
    (together,) = json.loads(reader.run("compare", "--json", "--over", "seed,inputs").out)
    assert (together["n"], together["mean"]) == (4, 3.25)


def test_what_only_another_rank_reads_is_recorded(reader):
    reader.write("share-0.txt", "1"), reader.write("share-1.txt", "1")
    reader.experiment("y", "def main(run):\n    open(f'share-{run.rank}.txt').read()")
    run_ranks(reader, 2, "+exp=y")
    reader.write("share-1.txt", "1")
    run_ranks(reader, 2, "+exp=y")
    reader.write("share-1.txt", "2")
    assert changed(reader.refused("+exp=y")) == ["share-1.txt"]


@pytest.mark.slow
def test_a_spawned_worker_records_what_it_reads(reader):
    reader.run("+exp=x", env={"WORKERS": 1, "START": "spawn"})
    reader.write("lazy.txt", "2")
    assert changed(reader.refused("+exp=x")) == ["lazy.txt"]
