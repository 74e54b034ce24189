"""A resume repeats one iteration and compares it, and a checkpoint cannot make it run code."""

import os

import pytest
import torch
from project import assert_same_run, record, rows, run_ranks
from scripts import script

COUNTER = "import sqlite3; db = sqlite3.connect(':memory:'); db.execute('create table seen (x)')"
COUNTED = (
    "db.execute('insert into seen values (1)'); model.bias.data += len(db.execute('select * from seen').fetchall())"
)


def test_a_resume_says_that_it_is_proved_and_leaves_no_witness_behind(project):
    project.experiment("x", script())
    project.run("+exp=x", "directory.root=whole")
    project.run("+exp=x", env={"STOP": 1}, code=143)
    assert rows(project.only_run())[-1]["step"] == 1
    assert "The resume is proved: step 2" in project.run("+exp=x").out
    assert_same_run(project.only_run(), project.only_run("whole"))
    assert not list(project.only_run().glob(".witness*"))


def test_state_that_no_walk_sees_is_refused_unharmed_and_can_be_overruled(project):
    inside = f"{COUNTED}\nrun.save('note.json', os.getpid())"
    project.experiment("x", script(COUNTER, inside), "checkpoint: {monitor: loss}")
    project.run("+exp=x", env={"STOP": 1}, code=143)
    folder = project.only_run()

    def stored():
        paths = [*folder.glob("checkpoints/*"), folder / "metrics.jsonl", folder / "note.json"]
        return {path: path.read_bytes() for path in paths}

    before, said = stored(), project.run("+exp=x", code=2).err
    assert "another result in the weights" in said and "db may hold state" in said and stored() == before
    assert "inexact" not in record(folder)
    project.run("+exp=x", "checkpoint.on_inexact=continue")
    assert "another result in the weights" in record(folder)["inexact"][0] and len(rows(folder)) == 5


def test_the_witness_of_a_periodic_save_serves_after_a_kill(project):
    kill = "if epoch == 3 and 'KILL' in os.environ:\n    time.sleep(0.3), os.kill(os.getpid(), 9)"
    project.experiment("x", script(COUNTER, f"{COUNTED}\n{kill}"), "checkpoint: {every_steps: 2}")
    project.run("+exp=x", env={"KILL": 1}, code=-9)
    assert "Step 2 was repeated" in project.run("+exp=x", code=2).err


def test_edited_code_goes_on_and_is_marked_only_if_it_computes_otherwise(project):
    project.experiment("x", script(inside="print(1)"))
    project.run("+exp=x", env={"STOP": 0}, code=143)
    project.edit("experiments/x.py", "print(1)", "print(2)")
    project.run("+exp=x", "code=current", env={"STOP": 2}, code=143)
    assert "inexact" not in record(project.only_run())
    project.edit("experiments/x.py", "print(2)", "model.bias.data += 1")
    project.run("+exp=x", "code=current")
    assert "may have changed" in record(project.only_run())["inexact"][0]


@pytest.mark.parametrize("before", [0, 300])
def test_a_constant_that_is_not_seeded_is_refused_though_no_iteration_reads_it(project, before):
    above = f"mixing = [np.zeros(3) for _ in range({before + 1})] + [np.random.default_rng().random(3)]"
    project.experiment("x", script(above, "mixing[0] += 1", result="mixing[-1].sum()"))
    project.run("+exp=x", env={"STOP": 1}, code=143)
    assert "The code above the loop gives mixing[" in project.run("+exp=x", code=2).err


def test_one_that_began_as_an_empty_array_marks_the_run_once_nothing_has_written_it(project):
    project.experiment(
        "x", script("mixing = np.empty(3); np.random.default_rng().random(out=mixing)", result="mixing[0]")
    )
    project.run("+exp=x", env={"STOP": 1}, code=143)
    project.run("+exp=x")
    assert record(project.only_run())["inexact"] == ["The code above the loop gave mixing other values on a resume."]


def test_a_stop_does_not_wait_for_the_witness_of_a_slow_iteration(project):
    project.experiment("x", script(inside="print('ran', epoch); time.sleep(2 * ('STOP' in os.environ))"))
    assert "ran 1" not in project.run("+exp=x", env={"STOP": 0}, code=143).out
    assert "not proved" in project.run("+exp=x").out


def test_a_gradient_into_a_restored_tensor_that_lost_its_graph_is_refused(project):
    inside = """
    for _ in run.steps(3):
        kept.append(model(x).sum())
        if os.environ.get("STOP") == "1":
            run.stop()
    sum(kept).backward(), kept.clear()
    """
    project.experiment("x", script("kept = []", inside))
    project.run("+exp=x", env={"STOP": 1}, code=75)
    assert "kept[0] was saved with an autograd graph" in project.run("+exp=x", code=2).err


def test_each_rank_gets_its_own_variables_back_and_all_refuse_together(project):
    above = f"{COUNTER}; mine, model = [run.rank], run.parallel(model)"
    inside = f"mine.append(random.random())\nif run.rank and run.cfg.hidden:\n    {COUNTED.replace('model.bias.data +=', 'torch.rand(')})"
    project.experiment("x", script(above, inside, result="run.log(mine=sum(mine))"), "hidden: false")
    run_ranks(project, 2, "+exp=x", "directory.root=whole")
    run_ranks(project, 2, "+exp=x", env={"STOP": 1}, codes=143)
    assert "is proved" in run_ranks(project, 2, "+exp=x")[0].out
    assert_same_run(project.only_run(), project.only_run("whole"))
    run_ranks(project, 2, "+exp=x", "hidden=true", env={"STOP": 1}, codes=143)
    assert "torch generator" in run_ranks(project, 2, "+exp=x", "hidden=true", codes=2)[0].err


@pytest.mark.parametrize("value", ["made = os.environ['TOKEN'] + '!'", "made = built"])
def test_text_that_holds_a_secret_comes_back_as_it_was_or_is_refused(project, value):
    text = script("built, made = ['hunter22'], ''; run.track(built=built)", value, result="[len(built[0]), len(made)]")
    project.experiment("x", text.replace("made = os", "made = made or os"), "token: ${secret:TOKEN}")
    project.run("+exp=x", env={"STOP": 1, "TOKEN": "hunter22"}, code=143)
    assert b"hunter22" not in (project.only_run() / "checkpoints/latest.pt").read_bytes()
    resumed = project.run("+exp=x", env={"TOKEN": "a longer one"}, code=2 * ("TOKEN" in value))
    assert "that secret has another value" in resumed.err if resumed.code else "[8, 1]" in resumed.out


def renamed(value, old, new):
    if isinstance(value, dict):
        return type(value)((key, renamed(each, old, new)) for key, each in value.items())
    if type(value) in (list, tuple):
        return new if value == old else type(value)(renamed(each, old, new) for each in value)
    return value


NAMED = [(os.name, "system"), ("os", "system"), ("subprocess", "Popen"), ("builtins", "eval"), ("torch", "load")]


@pytest.mark.parametrize("name", NAMED, ids=".".join)
def test_a_checkpoint_that_names_a_dangerous_function_runs_nothing(project, name):
    argument = "__import__('os').mkdir('ran')" if "eval" in name else "./mark"
    project.write("mark", "#!/bin/sh\nmkdir ran").chmod(0o755)
    inside = f"act = act or functools.partial(len, {argument!r}); act()"
    project.experiment("x", script("act = None", inside, result="act and act()"))
    project.run("+exp=x", env={"STOP": 1}, code=143)
    folder = project.only_run()
    payload = renamed(torch.load(path := folder / "checkpoints/step-2.pt"), ("builtins", "len"), name)
    assert repr(name) in repr(payload)
    path.unlink(), torch.save(payload, path)
    assert "could not be put back" in project.run("+exp=x", code=2).err
    if name == NAMED[0]:
        project.run("eval", folder, "--checkpoint", "latest"), project.run("export", folder, "-o", "weights.pt")
        project.run("+exp=x", f"init_from={path}", "directory.root=next")
    assert not (project.dir / "ran").exists()


@pytest.mark.parametrize("has_state", [False, True])
def test_with_state_out_of_sight_a_resume_goes_back_to_a_witness(project, has_state):
    inside = f"{COUNTED if has_state else 'db.commit()'}\ntime.sleep(2 * (os.environ.get('STOP') == str(epoch)))"
    project.experiment("x", script(COUNTER, inside), "checkpoint: {every_steps: 1}")
    project.run("+exp=x", env={"STOP": 2}, code=143)
    resumed = project.run("+exp=x", code=2 * has_state)
    assert "Going back" in resumed.out and ("Step 2 was repeated" in resumed.err) == has_state
    if not has_state:
        project.run("+exp=x", "directory.root=whole")
        assert_same_run(project.only_run(), project.only_run("whole"))


def test_with_state_out_of_sight_and_no_witness_a_resume_is_refused(project):
    project.experiment("x", script(COUNTER, f"{COUNTED}\ntime.sleep(2 * ('STOP' in os.environ))"))
    project.run("+exp=x", env={"STOP": 0}, code=143)
    assert "no witness, and db may hold state" in project.run("+exp=x", code=2).err
    project.run("+exp=x", "checkpoint.on_inexact=continue")
    assert "no witness" in record(project.only_run())["inexact"][0]


def test_persistent_workers_of_torchs_loader_are_named_at_the_save_and_refused(project):
    above = "valid = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)"
    project.experiment("x", script(above, "epoch % 3 or list(valid)"))
    assert "valid._iterator changed in the loop" in project.run("+exp=x", env={"STOP": 0}, code=143).err
    assert "valid._iterator changed in the loop" in project.run("+exp=x", code=2).err


def test_a_stop_gives_up_its_witness_rather_than_remove_a_file_twice(project):
    inside = "kept.append(run.dir / f'w{epoch}'); len(kept) > 1 and os.remove(kept.pop(0)); kept[-1].touch()"
    project.experiment("x", script("kept = []", inside))
    project.run("+exp=x", env={"STOP": 1}, code=143)
    project.run("+exp=x")
    assert [path.name for path in project.only_run().glob("w?")] == ["w4"]


PHASES = """
    import os, torch
    def main(run):
        for phase in (0, 1):
            for epoch in run.epochs(2 + 2 * phase):
                for _ in run.steps(1):
                    if (phase, epoch) == (1, 1) and "STOP" in os.environ:
                        run.stop()
                if epoch == 1 - phase:
                    torch.save(phase, "best.pt")
            print("it ended at", epoch)
        return torch.load("best.pt")
"""


def test_a_replay_does_not_leave_an_old_version_of_a_file_outside_the_run(project):
    project.experiment("x", PHASES, "checkpoint: {every_steps: 1}")
    project.run("+exp=x", env={"STOP": 1}, code=75)
    assert "result: 1" in project.run("+exp=x").out


NEIGHBOURS = """
    import contextlib, os, subprocess, tempfile
    def main(run):
        for epoch in run.epochs(2):
            {touch}
            if "RESUMED" in os.environ:
                subprocess.run("echo new > shared/theirs", shell=True, check=True)
        for step in run.steps(3):
            if step == 0 and "RESUMED" not in os.environ:
                run.stop()
"""


@pytest.mark.parametrize(
    "touch",
    [
        'tempfile.NamedTemporaryFile(dir="shared").close()',
        'tempfile.TemporaryFile(dir="shared").close()',
        'os.remove("link"), os.symlink("shared", "link")',
        'with contextlib.suppress(FileExistsError): os.symlink("elsewhere", "link")',
    ],
)
def test_a_replay_leaves_alone_what_others_write_in_a_folder_that_it_uses(project, touch):
    project.experiment("x", NEIGHBOURS.format(touch=touch), "checkpoint: {every_steps: 1}")
    theirs = project.write("shared/theirs", "old")
    (project.dir / "link").symlink_to("shared")
    project.run("+exp=x", code=75)
    project.run("+exp=x", env={"RESUMED": 1})
    assert theirs.read_text() == "new\n" == (project.dir / "link/theirs").read_text()


BETWEEN = """
    import os, torch
    def main(run):
        path = run.dir / "mine.pt" if run.cfg.inside else "mine.pt"
        for step in run.steps(3):
            step or torch.save(1, path)
        first = torch.load(path)
        for step in run.steps(6):
            step or torch.save(2, path)
            if os.environ.get("STOP") == str(step):
                run.stop()
        return [first, torch.load(path)]
"""


@pytest.mark.parametrize("inside", [True, False])
def test_code_between_two_loops_reads_a_file_as_it_was_then(project, inside):
    project.experiment("x", BETWEEN, f"inside: {inside}\ncheckpoint: {{every_steps: 1}}")
    for step in (1, 3):
        project.run("+exp=x", env={"STOP": step}, code=75)
    assert "result: [1, 2]" in project.run("+exp=x").out
