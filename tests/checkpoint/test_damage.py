import errno
import json
import os
import re
import shutil

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from project import assert_same_run, record, rows, wait_for_saves

from runner import Run, RunnerError
from runner.checkpoint import BestAndLatest


def writable(path):
    path.chmod(0o644)
    return path


def flip(path, position=None, bit=1):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= bit
    writable(path).write_bytes(content)


def cut(path):
    writable(path).write_bytes(path.read_bytes()[:-100])


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def plant(path):
    torch.save({"_runner": Planted()}, writable(path))


@pytest.fixture
def stopped(subject):
    subject.run("+exp=subject", "checkpoint.every_steps=4", env={"STOP": "SIGTERM@5"}, code=143)
    return subject.only_run()


@pytest.mark.parametrize(
    "damage", [flip, cut, plant, lambda path: writable(path).write_bytes(b"")], ids=["flip", "cut", "pickle", "empty"]
)
def test_a_damaged_checkpoint_is_set_aside_and_the_previous_one_gives_the_same_bits(
    subject, stopped, reference, damage
):
    damage(stopped / "checkpoints/step-6.pt")
    result = subject.run("+exp=subject")
    assert "step-6.pt is damaged" in result.err and "Resuming at step 4" in result.out
    assert (stopped / "checkpoints/step-6.pt.damaged").exists() and not (subject.dir / "planted").exists()
    assert_same_run(stopped, reference())


def test_a_damaged_best_file_is_made_again_from_an_earlier_checkpoint(subject, stopped, reference):
    flip(stopped / "checkpoints/best.pt")
    assert "Resuming at step 4" in subject.run("+exp=subject").out
    assert_same_run(stopped, reference())


def test_with_no_sound_checkpoint_the_run_is_refused_every_time(subject, stopped):
    for path in stopped.glob("checkpoints/step-*.pt"):
        flip(path)
    for _ in range(2):
        assert "no sound checkpoint" in subject.refused("+exp=subject")


def test_a_flipped_bit_is_found_wherever_it_is(tmp_path):
    with Run(tmp_path) as run:
        run.track(weight=torch.zeros(4))
        list(run.steps(1))
    path = tmp_path / "checkpoints/step-1.pt"
    sound = path.read_bytes()
    assert torch.load(path, mmap=True)["weight"].tolist() == [0] * 4
    for position in [*range(0, len(sound), 101), *range(len(sound) - 300, len(sound))]:
        path.write_bytes(sound)
        flip(path, position, 1 << position % 8)
        with pytest.raises(RunnerError, match="no sound checkpoint"):
            Run(tmp_path)


def test_torn_records_do_not_block_a_resume(subject, stopped, reference):
    (stopped / "run.json").write_bytes((stopped / "run.json").read_bytes()[:50])
    with open(stopped / "metrics.jsonl", "ab") as metrics, open(stopped / "imports.jsonl", "ab") as imports:
        metrics.write(b'{"step": 6, "ti'), imports.write(b'{"modu')
    subject.run("+exp=subject")
    assert_same_run(stopped, reference())


def test_metrics_that_lost_rows_are_reported_and_stay_whole_lines(subject, stopped, reference):
    cut(stopped / "metrics.jsonl")
    assert "lost rows" in subject.run("+exp=subject").err and "lost rows" in record(stopped)["inexact"][0]
    assert rows(stopped) == rows(reference())[1:]


def test_a_newer_format_is_refused(subject, stopped):
    path = stopped / "checkpoints/step-6.pt"
    saved = torch.load(path)
    saved["_runner"]["format"] = 99
    torch.save(saved, writable(path))
    assert "has format 99" in subject.refused("+exp=subject")
    (stopped / "run.json").write_text(json.dumps(record(stopped) | {"format": 99}))
    assert "has format 99" in subject.refused("+exp=subject")


FULL_DISK = """
    import os, resource, signal, torch
    from project import wait_for_saves
    def main(run):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        weight = torch.zeros(100_000)
        run.track(weight=weight)
        for step in run.steps(6):
            full = str(step) in os.environ.get("FULL", "")
            wait_for_saves()
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000 if full else -1, -1))
            weight += 1
            run.log(score=abs(step - 2))
        run.load_best()
        return weight[0]
"""


def test_a_full_disk_leaves_earlier_checkpoints_whole_and_names_the_cause(project):
    project.experiment("x", FULL_DISK, "checkpoint: {every_steps: 1, monitor: score, mode: min}")
    result = project.run("+exp=x", env={"FULL": "345"}, code=1)
    assert "Could not save the last state" in result.err and os.strerror(errno.EFBIG) in result.err
    folder = project.only_run() / "checkpoints"
    assert not list(folder.glob(".*")) and torch.load(folder / "latest.pt")["weight"][0] == 3
    assert "result: 3.0" in project.run("+exp=x").out


def test_a_failed_write_is_tried_again_and_a_best_state_is_not_lost(project):
    project.experiment("x", FULL_DISK, "checkpoint: {every_steps: 1, monitor: score, mode: min}")
    result = project.run("+exp=x", env={"FULL": "23"})
    assert "tried again" in result.err and "result: 3.0" in result.out


CRASHING = """
    import os, sys, torch
    from project import wait_for_saves
    def main(run):
        weight = torch.zeros(3)
        run.track(weight=weight)
        left = [int(os.environ.get("CRASH", -1))]

        def count(event, arguments):
            changes = ("os.rename", "os.remove", "os.symlink", "os.link", "os.mkdir", "os.truncate", "fsync")
            writes = event == "open" and "w" in str(arguments[1])
            if left[1:] and (writes or event in changes):
                left[0] -= 1
                if left[0] == -1:
                    os.kill(os.getpid(), 9)

        run.ignore("left")
        sys.addaudithook(count)
        fsync = os.fsync
        os.fsync = lambda descriptor: (sys.audit("fsync"), fsync(descriptor))
        for step in run.steps(3):
            wait_for_saves()
            if step == 1:
                left.append("armed")
            weight += torch.rand(3)
            run.log(score=[2, 1, 3][step])
        run.load_best()
        return weight
"""


def leavings(folder):
    """The files' names, where the links lead, and the lines of the files that grow."""
    files = {re.sub(r"\d+-\d+\.partial", "", str(path)): path for path in folder.rglob("*") if not path.is_dir()}
    held = {name: os.readlink(path) if path.is_symlink() else path.stat().st_size > 0 for name, path in files.items()}
    return held, [(folder / name).read_bytes().count(b"\n") for name in (".manifest", "metrics.jsonl")]


@pytest.mark.slow
@pytest.mark.long
def test_a_crash_at_each_file_operation_of_saving_and_pruning_resumes_exactly(project):
    project.experiment(
        "x",
        CRASHING,
        "checkpoint: {every_steps: 1, keep_last: 1, monitor: score, mode: min}\ndiagnostics: {enabled: false}",
    )
    project.run("+exp=x", "directory.root=unstopped")
    expected, before = project.only_run("unstopped"), None
    for operation in range(100):
        if project.run("+exp=x", env={"CRASH": operation}, code=None).code == 0:
            break
        folder = project.only_run()
        assert torch.load(folder / "checkpoints/best.pt")["_runner"]["score"] in (2, 1)
        assert torch.load(folder / "checkpoints/latest.pt")["_runner"]["step"] >= 1
        if (left := leavings(folder)) != before:  # An fsync changes nothing that a kill leaves.
            project.run("+exp=x")
            assert_same_run(folder, expected)
            assert not list(folder.glob("checkpoints/.*"))
        before = left
        shutil.rmtree(project.dir / "runs")
    assert 25 < operation < 99


class Crash(BaseException):
    pass


class Checkpoints(RuleBasedStateMachine):
    """The model is a list of scores, of which those up to the last save are safe."""

    def __init__(self):
        import tempfile
        from pathlib import Path

        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.scores, self.saved, self.wanted = [], [], False
        self.begin()

    def due(self, step, seconds, cost):
        return self.wanted

    def begin(self):
        policy = BestAndLatest(monitor="score", mode="min", keep_best=2)
        policy.due = self.due
        self.run = Run(self.folder, checkpoint=policy).__enter__()
        self.seen = []
        self.run.track(seen=self.seen)
        self.loop = self.run.steps(10**6)
        assert next(self.loop) == len(self.scores) and self.seen == self.scores

    @rule(score=st.sampled_from([0, 1, 2, 3, 4, 5, 6, float("inf")]), save=st.booleans())
    def iterate(self, score, save):
        self.seen.append(score), self.scores.append(score)
        self.run.log(score=score)
        self.wanted = save
        next(self.loop)
        if save:
            self.saved = [*self.saved[-1:], len(self.scores)]

    @rule(damage=st.booleans())
    def crash_and_resume(self, damage):
        self.end()
        if damage and len(self.saved) == 2:
            flip(self.folder / f"checkpoints/step-{self.saved.pop()}.pt")
        del self.scores[self.saved[-1] if self.saved else 0 :]
        self.begin()

    def end(self):
        with pytest.raises(Crash):
            self.loop.throw(Crash)
        self.run.__exit__(Crash, Crash(), None)

    @invariant()
    def the_folder_matches_the_model(self):
        wait_for_saves()
        folder = self.folder / "checkpoints"
        assert [float(row["score"]) for row in rows(self.folder)] == self.scores
        assert {path.name for path in folder.glob("step-*.pt")} == {f"step-{step}.pt" for step in self.saved}
        assert len(list(folder.glob("best-*.pt"))) <= 6
        if min(self.scores, default=float("inf")) < float("inf"):
            assert torch.load(folder / "best.pt")["seen"] == self.scores[: self.scores.index(min(self.scores)) + 1]
        else:
            assert not os.path.lexists(folder / "best.pt")
        if self.saved:
            assert torch.load(folder / "latest.pt")["seen"] == self.scores[: self.saved[-1]]

    def teardown(self):
        self.end()
        shutil.rmtree(self.folder)


TestCheckpoints = Checkpoints.TestCase
TestCheckpoints.settings = settings(
    max_examples=25, stateful_step_count=20, derandomize=True, deadline=None, database=None
)
