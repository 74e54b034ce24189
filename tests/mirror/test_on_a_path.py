"""A mirror that is a plain path, whose objects a test can read and change."""

import gzip
import json
import shutil
import time

import pytest
from project import ON_ONE_THREAD, Project, assert_same_run, record, wait_for

slow = pytest.mark.slow


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def command(mirror):
    return *ON_ONE_THREAD, f"directory.mirror={mirror}"


def entry_file(mirror):
    return max(mirror.glob(".runner-index/*/*/*.json"))


def change_entry(mirror, **fields):
    entry_file(mirror).write_text(json.dumps(json.loads(entry_file(mirror).read_text()) | fields))


def test_an_empty_disk_goes_on_and_a_folder_that_has_parted_is_kept(subject, mirror, command, reference, tmp_path):
    subject.run(*command, env={"STOP": "SIGTERM@3"}, code=143)
    other = Project(tmp_path / "other").with_subject()
    assert "The resume is proved" in other.run(*command, env={"STOP": "SIGTERM@6"}, code=143).text
    subject.run(*command, "directory.mirror=null", env={"STOP": "SIGTERM@8"}, code=143)

    before = {path: path.read_bytes() for path in mirror.rglob("*") if path.is_file()}
    message = subject.refused(*command)
    assert "have parted" in message and "step 9, and there at step 7" in message
    assert before == {path: path.read_bytes() for path in mirror.rglob("*") if path.is_file()}
    subject.run(*message.split("python -m runner ")[-1].split(), "--yes")
    assert "Resuming at step 9" in subject.run(*command).text

    assert "has finished already" in other.run(*command).text and not list(other.only_run().glob("checkpoints/*.pt"))
    other.run("eval", other.only_run())
    for project in (subject, other):
        assert_same_run(project.only_run(), reference("device.threads=1"))


@slow
def test_a_list_of_files_cannot_lead_out_of_the_folder(subject, mirror, command):
    subject.run(*command, env={"STOP": "SIGTERM@3"}, code=143)
    shutil.rmtree(subject.dir / "runs")
    (listed,) = mirror.rglob("*files.json.gz")
    files = json.loads(gzip.decompress(listed.read_bytes()))
    file, outside = files["config.yaml"], subject.dir / "outside"
    for more in (
        {"../../../outside": file},
        {str(outside): file},
        {"link": [f"-> {subject.dir}", [], False]},
        {"link": ["-> code", [], False], "link/outside": file},
        {".runner.mirror": file},
        {"own": [file[0], [["../other", 0, 1]], False]},
    ):
        listed.write_bytes(gzip.compress(json.dumps(files | more).encode()))
        assert "cannot be a file in a run's folder" in subject.run(*command, code=2).err
        assert not outside.exists() and not subject.runs()


@slow
def test_a_damaged_checkpoint_in_the_mirror_is_passed_over(subject, mirror, command, reference):
    subject.run(*command, "checkpoint.every_steps=1", env={"STOP": "SIGTERM@7"}, code=143)
    shutil.rmtree(subject.dir / "runs")
    next(mirror.rglob("*step-8.pt")).unlink()
    assert "Resuming at step 7" in subject.run(*command).text
    assert_same_run(subject.only_run(), reference("device.threads=1"))


@slow
def test_a_folder_that_has_lost_its_checkpoints_does_not_start_again_over_the_mirror(subject, command):
    subject.run(*command, env={"STOP": "SIGTERM@1"}, code=143)
    shutil.rmtree(subject.only_run() / "checkpoints")
    alone = subject.run(*ON_ONE_THREAD, "checkpoint.every_steps=1", env={"STOP": "SIGTERM@5"}, code=143)
    assert "Resuming at step 2" in alone.text
    shutil.rmtree(subject.only_run() / "checkpoints")
    assert "has lost its checkpoints" in subject.run(*command, code=2).err


@slow
def test_one_machine_at_a_time_writes(subject, mirror, command, reference, tmp_path):
    first = subject.start(*command, "checkpoint.every_steps=1", env={"HOLD": 5})
    wait_for(lambda: list(mirror.rglob("*step-5.pt")) and (subject.dir / "held").exists())
    time.sleep(0.5)
    other = Project(tmp_path / "other").with_subject()
    assert "is already running" in other.refused(*command)

    holder = json.loads(entry_file(mirror).read_text())["holder"] | {"host": "elsewhere"}
    change_entry(mirror, holder=holder, renewed=time.time() - 117)  # As after two minutes without a link.
    assert "is held on elsewhere" in other.run(*command).text
    (subject.only_run() / "checkpoints/any").touch()  # It would find out by itself at its next renewal.
    wait_for(lambda: "the loss of its mirror" in first.text)
    newest = entry_file(mirror).read_bytes()
    (subject.dir / "go").touch()
    assert first.wait().code == 75 and record(subject.only_run())["status"] == "stopped"
    assert entry_file(mirror).read_bytes() == newest
    assert_same_run(other.only_run(), reference("device.threads=1"))


@slow
def test_what_is_deleted_here_stays_in_the_mirror_and_an_overwrite_replaces_it(subject, mirror, command, reference):
    subject.run(*command, "directory.mirror=null")
    subject.run("-m", *command)
    shutil.rmtree(subject.only_run() / "checkpoints")
    subject.run("tag", subject.only_run(), "paper")
    subject.run(*command)
    shutil.rmtree(subject.dir / "runs")
    assert json.loads(subject.run("ls", mirror, "--json").out)[0]["tags"] == ["paper"]
    subject.run("resume=" + str(next(mirror.glob("subject/*"))).replace("=", r"\="))
    assert_same_run(subject.only_run(), reference("device.threads=1"))

    shutil.rmtree(subject.dir / "runs")
    subject.run(*command, "overwrite=true", env={"STOP": "SIGTERM@2"}, code=143)
    assert [path.name.partition("-")[2] for path in mirror.rglob("*.pt")] == ["step-3.pt"]


@slow
def test_own_files_links_and_paths_to_them_reach_a_project_in_another_place(project, mirror, tmp_path):
    code = """
        import os, signal
        def main(run):
            best, scores = None, {}
            for step in run.steps(6):
                if step == 0:
                    (best := run.dir / "a b.partial").write_text("first")
                    (run.dir / "links").mkdir()
                    (run.dir / "links/last").symlink_to(best)
                    scores[str(best)] = 1
                if step == 2 and "STOP" in os.environ:
                    os.kill(os.getpid(), signal.SIGTERM)
            return [open(path).read() for path in (best, *scores, run.dir / "links/last")]
    """
    other, command = Project(tmp_path / "other"), ("+exp=files", f"directory.mirror={mirror}")
    for each in (project, other):
        each.experiment("files", code)
    project.run(*command, env={"STOP": 1}, code=143)
    shutil.rmtree(project.dir / "runs")
    other.run(*command)
    assert record(other.only_run())["result"] == ["first"] * 3

    project.run(*command)
    for each, text in ((other, "theirs"), (project, "ours")):
        (each.only_run() / "figure.txt").write_text(text)
    other.run(*command)
    assert "each have their own figure.txt" in project.refused(*command)
    (project.only_run() / "figure.txt").rename(project.only_run() / "ours.txt")
    project.run(f"resume={next(mirror.glob('files/*'))}")
    assert (project.only_run() / "figure.txt").read_text() == "theirs"


def test_a_mirror_that_cannot_be_one_is_refused(subject):
    for mirror, cause in {
        "s3://key:secret@bucket": "takes no credentials",
        "ftp://host/runs": "is no mirror",
        "runs/copies": "one in the other",
    }.items():
        assert cause in subject.refused(*ON_ONE_THREAD, f"directory.mirror={mirror}")
