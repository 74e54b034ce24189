"""A user's project in a temporary folder, and real runner processes in it.

Importing torch takes seconds, so most processes are forked from a server that has it loaded.
`fresh=True` starts `python -m runner` itself.
"""

import atexit
import contextlib
import functools
import importlib
import json
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch

SERVER = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch._dynamo", "runner.run", "runner.cli.train", "project", "preloaded"]
TRAINERS = ("lightning", "pytorch_lightning", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft")
ROOT = Path(__file__).parents[1]
SUBJECT = ROOT / "tests/subject.py"
ON_ONE_THREAD = ("+exp=subject", "device=cpu", "device.threads=1", "loader.num_workers=0")


@functools.cache
def _server(libraries):
    """In older Pythons the server ignores this process's path, and skips what it cannot import."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload([*libraries, *_PRELOADED])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        server.ensure_running()
    return server


def _forked(folder, arguments, environment, out, err, script):
    from runner.cli import main

    os.setsid()
    os.chdir(folder)
    importlib.reload(sys.modules["runner.process.start"])  # The server imported it in another folder.
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if not Path(entry).is_relative_to(SUBJECT.parent))]
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    atexit._clear()
    try:
        if script:
            os.environ.setdefault("PYTHONHASHSEED", "0")  # The server's holds, and a script is not started again.
            sys.argv, sys.path[0] = [script, *arguments], str((folder / script).parent)
            runpy.run_path(str(folder / script), run_name="__main__")
        else:
            sys.exit(main(arguments))
    finally:
        atexit._run_exitfuncs()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Process:
    """Leads a session of its own, so `os.killpg(process.pid, ...)` reaches it and its workers."""

    def __init__(self, folder, arguments, environment, logs, command, script, libraries):
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with open(self._out, "ab") as out, open(self._err, "ab") as err:
            if command:
                self._process = subprocess.Popen(
                    [*command, *arguments],
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            else:
                self._process = SERVER.Process(
                    target=_forked, args=(folder, arguments, environment, self._out, self._err, script)
                )
                connect = _server(libraries).connect_to_new_process
                with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
                    self._process.start()
        self.pid = self._process.pid

    @property
    def code(self):
        return self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode

    @property
    def text(self):
        return self._out.read_text(errors="replace") + self._err.read_text(errors="replace")

    def wait(self, seconds=240):
        wait_for(lambda: self.code is not None, seconds)
        return Result(self.code, self._out.read_text(errors="replace"), self._err.read_text(errors="replace"))


class Project:
    def __init__(self, folder):
        self.dir = folder / "project"
        self.dir.mkdir(parents=True)
        self._logs = folder
        self.processes = []
        self.script = None
        """What is started in the place of `python -m runner`."""
        self.libraries = ()
        """Modules that its processes are to have loaded, in a server of their own."""

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def edit(self, name, old, new):
        text = (self.dir / name).read_text()
        assert old in text
        (self.dir / name).write_text(text.replace(old, new))

    def experiment(self, name, code, config=""):
        """Writes experiments/<name>.py, and a config that takes its `main` as the entry."""
        self.write(f"experiments/{name}.py", code)
        self.write(
            f"configs/exp/{name}.yaml",
            f"# @package _global_\nentry: experiments.{name}:main\n{textwrap.dedent(config)}\n",
        )

    def with_subject(self):
        """Adds `+exp=subject`, the experiment of subject.py."""
        config = "form: steps\nlength: 12\nlr: 0.01\nwidth: 8\ncheckpoint: {monitor: score, mode: max}"
        self.experiment("subject", SUBJECT.read_text(), config)
        return self

    def start(self, *arguments, env=None, fresh=False, command=None):
        environment = os.environ | {key: str(value) for key, value in (env or {}).items()}
        program = [self.script] if self.script else ["-m", "runner"]
        command = command or ([sys.executable, *program] if fresh else None)
        logs = self._logs / f"process-{len(self.processes)}"
        words = list(map(str, arguments))
        self.processes.append(Process(self.dir, words, environment, logs, command, self.script, self.libraries))
        return self.processes[-1]

    def run(self, *arguments, code=0, **options):
        """Runs to the end and checks the exit status, unless `code` is None. A kill gives -9."""
        result = self.start(*arguments, **options).wait()
        assert code in (None, result.code), f"exit {result.code}, not {code}:\n{result.text}"
        return result

    def refused(self, *arguments, **options):
        """The message of a command that exits with 2, shows no traceback and writes nothing."""
        before = self.files()
        result = self.run(*arguments, code=2, **options)
        assert "Traceback" not in result.text
        assert self.files() == before
        return result.err

    def files(self):
        return {path: path.read_bytes() if path.is_file() else None for path in self.dir.rglob("*")}

    def runs(self, root="runs"):
        return sorted(path.parent for path in (self.dir / root).rglob("origin.json"))

    def only_run(self, root="runs"):
        (folder,) = self.runs(root)
        return folder

    def close(self):
        for process in self.processes:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(project, count, *arguments, env=None):
    """`{rank}` in an argument is each rank's number. `project` may be a list, with one for each rank."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        (project[rank] if isinstance(project, list) else project).start(
            *(argument.replace("{rank}", str(rank)) for argument in arguments),
            env=LOOPBACK | shared | {"RANK": rank, "LOCAL_RANK": rank} | (env or {}),
        )
        for rank in range(count)
    ]


def run_ranks(project, count, *arguments, env=None, codes=0):
    results = [process.wait() for process in start_ranks(project, count, *arguments, env=env)]
    expected = codes if isinstance(codes, list) else [codes] * count
    assert [result.code for result in results] == expected, "\n---\n".join(result.text for result in results)
    return results


def wait_for_saves():
    """Until this process has written the checkpoints that it began."""
    for thread in threading.enumerate():
        if thread.name == "runner-checkpoint":
            thread.join()


def record(folder):
    return json.loads((folder / "run.json").read_text())


def rows(folder):
    """The metrics, less the clock."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "time"} for line in lines]


def assert_same(first, second, where="state"):
    if isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype and torch.equal(first, second), where
    elif isinstance(first, dict):
        assert first.keys() == second.keys(), where
        for key in first:
            assert_same(first[key], second[key], f"{where}.{key}")
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), where
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert first == second, where


def tracked(path):
    return {name: value for name, value in torch.load(path).items() if name != "_runner"}


def assert_same_run(first, second):
    """The same weights, best weights, metrics and result, bit for bit."""
    assert record(first)["status"] == record(second)["status"] == "finished"
    for name in ("latest.pt", "best.pt"):
        paths = [folder / "checkpoints" / name for folder in (first, second)]
        if name == "latest.pt" or any(path.exists() for path in paths):
            assert_same(*map(tracked, paths), name)
    assert rows(first) == rows(second)
    assert record(first)["result"] == record(second)["result"]


def asking(project, *words):
    """A command that has come to its question."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-m", "runner", *map(str, words)], cwd=project.dir, text=True, **pipes)
    shown = ""
    while not shown.endswith("[y/N] "):
        char = process.stdout.read(1)
        assert char, process.stderr.read()
        shown += char
    return process, shown
