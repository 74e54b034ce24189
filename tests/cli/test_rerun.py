"""`rerun`: training again from a run's own config and code."""

import shlex
import shutil

import pytest
from project import ON_ONE_THREAD, ROOT, Project, assert_same_run, record


def spoil(project):
    project.edit("experiments/subject.py", "Dropout(0.3)", "Dropout(0.6)")
    project.edit("configs/exp/subject.yaml", "lr: 0.01", "lr: 0.5")


def test_lists_sweep_with_the_runs_own_config_and_code(subject, reference):
    subject.run("-m", *ON_ONE_THREAD, "width=8,1")
    (best, _) = sorted(subject.runs(), key=lambda each: -record(each)["best"]["score"])
    spoil(subject)
    assert "2 finished (1 had finished before)" in subject.run("rerun", "runs", "--top=1", "seed=0,1").out
    (new,) = (each for each in subject.runs() if record(each)["rerun_of"] == record(best)["id"])
    width = record(best)["params"]["width"]
    assert new.name.startswith(f"seed=1,width={width}-")
    assert_same_run(new, reference("device.threads=1", "seed=1", *[f"width={width}"] * (width != 8)))
    assert "  2  subject" in (table := subject.run("compare").out) and "different versions" not in table
    assert "takes no overwrite" in subject.refused("rerun", best, "overwrite=true")
    assert "--top N" in subject.refused("rerun", "runs")


@pytest.mark.slow
@pytest.mark.parametrize("is_script", [False, True])
def test_a_colleague_needs_only_the_folder(subject, tmp_path, is_script):
    if is_script:
        shutil.copytree(ROOT / "tests/adopted", subject.dir, dirs_exist_ok=True)
        subject.script = "src/train.py"
    subject.run(*() if is_script else (*ON_ONE_THREAD, "seed=null", f"directory.root={subject.dir / 'runs'}"))
    colleague = Project(tmp_path / "colleague")
    shutil.copytree(subject.only_run(), sent := colleague.dir / "sent", symlinks=True)
    shutil.rmtree(subject.dir)
    command = colleague.run("show", "sent").out.partition("  rerun  ")[2].partition("\n")[0]
    colleague.run(*shlex.split(command)[3:])
    assert_same_run(sent, colleague.only_run())
    files = [{path.relative_to(run) for path in run.glob("code/**/*.*")} for run in (sent, colleague.only_run())]
    assert files[0] == files[1]


@pytest.mark.slow
def test_a_plain_rerun_makes_a_second_copy_and_refuses_what_would_differ(subject):
    subject.run(*ON_ONE_THREAD, "snapshot=none")
    subject.run("rerun", record(first := subject.only_run())["id"][:6])
    assert_same_run(first, subject.only_run("reruns"))
    subject.run(f"resume={first}", "length=14")
    (child,) = set(subject.runs()) - {first}
    assert "went on from step 12" in subject.refused("rerun", child)
    spoil(subject)
    assert "has no copy of experiments/subject.py" in subject.refused("rerun", first, "seed=1")
    subject.run("rerun", first, "seed=1", "code=current")
