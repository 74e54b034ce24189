"""A user swaps each piece with a YAML file and a class of their own."""

from project import record

PIECES = """
    import contextlib, pathlib, torch

    class Directory:
        def __init__(self, tag):
            self.tag = tag

        def locate(self, name, label, digest):
            return pathlib.Path("runs", f"{self.tag}-{digest[:4]}")

    class Snapshot:
        def files(self, project, script):
            return [script, pathlib.Path("notes.txt")]

    class Seeding:
        def apply(self, seed):
            torch.manual_seed(seed + 1000)

    class Device:
        @contextlib.contextmanager
        def acquire(self, local_rank):
            yield torch.device("cpu"), "my own choice"

    class Loader:
        def source(self, request):
            self.items = request.dataset[::-1]
            return self

        def __len__(self):
            return len(self.items)

        def read(self, number, start):
            return ((self.items[i], i == len(self) - 1) for i in range(start, len(self)))

    class Checkpoint:
        monitor, mode, keep_last, keep_best, grace_seconds = None, "min", 9, 0, 5

        def due(self, step, seconds, cost):
            return step in (1, 4)

    class Logger:
        def open(self, run):
            self.file = open(run.dir / "mine.txt", "a")

        def log(self, step, values):
            print(step, values["item"], file=self.file)

        def close(self, status):
            print(status, file=self.file, flush=True)
"""
MAIN = """
    import os, torch
    def main(run):
        run.track(a=[])
        loader = run.loader("data", [1, 2, 3])
        for step in run.steps(5):
            run.log(item=loader.next())
            if step == 1 and "STOP" in os.environ:
                os.kill(os.getpid(), 15)
        return torch.initial_seed()
"""
GROUPS = ["directory", "snapshot", "seeding", "device", "loader", "checkpoint", "logger"]


def test_every_group_takes_a_users_class(project):
    project.write("pieces.py", PIECES)
    project.write("notes.txt", "")
    project.experiment("x", MAIN)
    for group in GROUPS:
        project.write(
            f"configs/{group}/mine.yaml", f"_target_: pieces.{group.title()}\n" + "tag: own" * (group == "directory")
        )
    command = ["+exp=x", *(f"{group}=mine" for group in GROUPS)]
    assert "cpu (my own choice)" in project.run(*command, env={"STOP": 1}, code=143).out
    project.run(*command)
    folder = project.only_run()
    assert folder.name.startswith("own-") and record(folder)["result"] == 1000
    assert sorted(path.name for path in (folder / "code").rglob("*.*")) == ["notes.txt", "x.py"]
    assert sorted(path.stem for path in folder.glob("checkpoints/step-*")) == ["step-1", "step-2", "step-4", "step-5"]
    assert (folder / "mine.txt").read_text().split("\n") == [
        "0 3",
        "1 2",
        "stopped",
        "2 1",
        "3 3",
        "4 2",
        "finished",
        "",
    ]


def test_build_makes_nested_targets_and_plain_containers():
    from omegaconf import OmegaConf

    import runner

    node = {"_target_": "builtins.dict", "sizes": [1, 2], "inner": {"_target_": "fractions.Fraction", "numerator": 3}}
    built = runner.build(OmegaConf.create(node))
    assert built == {"sizes": [1, 2], "inner": 3} and type(built["sizes"]) is list
    assert type(runner.build(OmegaConf.create({"_target_": "builtins.dict", "sizes": [1]}))["sizes"]) is list


def test_a_class_that_lacks_a_member_of_its_protocol_is_named(project):
    project.write("pieces.py", PIECES)
    project.write("configs/loader/mine.yaml", "_target_: pieces.Seeding")
    assert "pieces.Seeding has no source" in project.refused("+exp=foo", "loader=mine")


def test_a_projects_option_comes_before_the_bundled_one_of_that_name(project):
    project.write("configs/directory/hashed.yaml", "_target_: runner.directory.Hashed\nroot: elsewhere")
    project.experiment("foo", "def main(run):\n    return 'mine'")
    project.run("+exp=foo")
    assert record(project.only_run("elsewhere"))["result"] == "mine"


def test_exact_and_fast_seeding_set_the_kernels(project):
    project.experiment("x", "import torch\ndef main(run):\n    return torch.are_deterministic_algorithms_enabled()")
    assert "result: true" in project.run("+exp=x").out
    assert "result: false" in project.run("+exp=x", "seeding=fast").out


def test_with_no_checkpoints_a_stopped_run_starts_again(subject):
    command = ["+exp=subject", "checkpoint=none", "loader=plain"]
    subject.run(*command, env={"STOP": "SIGTERM@5"}, code=143)
    assert "starts again" in subject.run(*command).out
    assert not (subject.only_run() / "checkpoints").exists()
