"""The real libraries, on local files or against servers that the tests start, with telemetry off."""

import contextlib
import gzip
import json
import logging
import math
import os
import random
import shutil
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
from project import ROOT, is_alive, record, wait_for
from project import rows as stored_rows

from runner import Run, load_run
from runner.errors import RunnerError
from runner.logger import RunInfo
from runner.logger.mlflow import MLflow
from runner.logger.tensorboard import TensorBoard
from runner.logger.wandb import WandB

slow = pytest.mark.slow

UID = "ab" * 16
CONFIG = {"lr": 0.01, "model": {"width": 8}, "logger": {"mlflow": {"tracking_uri": "secret"}}}
QUIET = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "no_proxy": "127.0.0.1",
}
# Two rows at each step. The second repeats a name and a value, which a store could take for a duplicate.
ROWS = [
    {"step": step, "time": 1e9 + step, **values}
    for step in range(6)
    for values in ({"loss": step / 4}, {"loss": step / 4, "val/acc": step / 8})
]


@pytest.fixture(autouse=True)
def private_and_quiet(monkeypatch, tmp_path):
    monkeypatch.setattr("runner.logger.sender.STOP_SECONDS", 60)  # A busy machine is slow to import a library.
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / ".home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in (QUIET | folders | {"NETRC": str(tmp_path / ".netrc")}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "runs" / "foo" / "lr=0.01-3fa9c2d1"
    path.mkdir(parents=True)
    return path


def attempt(logger, folder, history, rows, status="finished", config=CONFIG):
    """One process's share of a run: `history` stands from before, and `rows` are logged now."""
    step = rows[0]["step"] if rows else 0
    logger.open(RunInfo(folder, "foo", UID, config, step, lambda: iter(history)))
    for row in rows:
        logger.log(row["step"], {key: value for key, value in row.items() if key not in ("step", "time")})
    logger.close(status)


def curve(rows, key):
    return [(row["step"], row[key]) for row in rows if key in row]


def warnings(caplog):
    return [text for name, level, text in caplog.record_tuples if (name, level) == ("runner", logging.WARNING)]


def dashboard(folder, **sizes):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={"scalars": 0} | sizes).Reload()


def tensorboard_curve(board, key):
    return [(event.step, event.tensor_proto.float_val[0]) for event in board.Tensors(key)]


def wandb_records(folder):
    """The records of the folder's one offline run. Its file is a LevelDB log, here of a single block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, records = path.read_bytes(), 7, []
    while position < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, position)
        assert kind == 1
        records.append(Record.FromString(data[position + 7 : position + 7 + size]))
        position += 7 + size
    return records


def wandb_rows(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(folder)
        if record.HasField("history")
    ]


def mlflow_runs(database, experiment="foo"):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{database}")
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def mlflow_curve(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))


def test_tensorboard_continues_from_the_middle_of_a_step(folder, caplog):
    attempt(TensorBoard(), folder, [], ROWS[:9], "stopped")
    board = dashboard(folder)
    assert tensorboard_curve(board, "loss") == curve(ROWS[:9], "loss")
    own = folder / "tensorboard" / "events.out.tfevents.9.own"
    own.write_text("kept")
    attempt(TensorBoard(), folder, ROWS[:5], ROWS[5:])
    assert own.read_text() == "kept"
    own.unlink()
    for view in (dashboard(folder), board.Reload()):  # One opened now, and one that was open throughout.
        for key in ("loss", "val/acc"):
            assert tensorboard_curve(view, key) == curve(ROWS, key)
    assert not warnings(caplog)


@slow
def test_tensorboard_takes_text_and_values_that_are_not_finite(folder):
    history = [{"step": 0, "time": 1.0, "loss": "NaN"}]
    attempt(TensorBoard(), folder, history, [{"step": 1, "loss": math.inf, "sample": "<b>é", "none": None}])
    board = dashboard(folder)
    assert str(tensorboard_curve(board, "loss")) == "[(0, nan), (1, inf)]"
    assert board.Tensors("sample")[0].tensor_proto.string_val[0].decode() == "    <b>é\n"
    config = board.Tensors("config")[0].tensor_proto.string_val[0].decode()
    assert "width: 8" in config and "secret" not in config


@slow
def test_offline_wandb_keeps_one_whole_run(folder, caplog):
    attempt(WandB(), folder, [], ROWS[:9], "stopped")
    attempt(WandB(tags=["a"]), folder, ROWS[:5], ROWS[5:])
    rows = wandb_rows(folder)
    assert [curve(rows, key) for key in ("loss", "val/acc")] == [curve(ROWS, "loss"), curve(ROWS, "val/acc")]
    run = next(record.run for record in wandb_records(folder) if record.HasField("run"))
    assert (run.run_id, run.project, run.display_name, list(run.tags)) == (UID, "foo", folder.name, ["a"])
    assert {item.key for item in run.config.update} - {"_wandb"} == {"lr", "model"}
    assert not warnings(caplog)


class WandBServer(BaseHTTPRequestHandler):
    """As much of W&B's service as its client needs to create, resume and finish one run."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        lines, query = self.server.lines, request.get("query", "")
        lines += request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        project = {"id": "p", "name": "foo", "entity": {"id": "e", "name": "team"}}
        bucket = {"id": "b", "name": UID, "project": project, "historyLineCount": len(lines)}
        data = {}
        if "upsertBucket" in query:
            data = {"upsertBucket": {"bucket": bucket}}
        elif "createRunFiles" in query:
            data = {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        elif "historyTail" in query and lines:
            bucket |= {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
            bucket |= {"config": "{}", "wandbConfig": '{"t": 1}', "logLineCount": 0, "eventsLineCount": 0}
            data = {"model": project | {"bucket": bucket}}
        elif "viewer" in query:
            data = {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}"}}
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


@slow
def test_online_wandb_gets_each_row_once(folder, monkeypatch, caplog):
    with ThreadingHTTPServer(("127.0.0.1", 0), WandBServer) as server:
        server.lines = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
        try:
            attempt(WandB(mode="online"), folder, ROWS[:2], ROWS[2:9], "failed")
            attempt(WandB(mode="online"), folder, ROWS[:5], ROWS[5:])
        finally:
            server.shutdown()
    assert not warnings(caplog)
    rows = [json.loads(line) for line in server.lines]
    assert [curve(rows, key) for key in ("loss", "val/acc")] == [curve(ROWS, "loss"), curve(ROWS, "val/acc")]


@slow
def test_mlflow_continues_one_run_with_each_point_once(folder, tmp_path, caplog):
    store = tmp_path / "é 50%" / ".mlflow"
    odd = {"step": 5, "acc@5": 0.5, "acc#5": 0.7, "../up": 1, "loss_nan": math.nan, "text": "hi", "list": [1]}
    attempt(MLflow(folder=store), folder, ROWS[:2], ROWS[2:9], "stopped", CONFIG | {"workers": 0})
    client, (run,) = mlflow_runs(store / "mlflow.db")
    assert run.info.status == "KILLED"
    attempt(MLflow(folder=store), folder, ROWS[:5], [*ROWS[5:], odd], config=CONFIG | {"workers": 2})
    client, (run,) = mlflow_runs(store / "mlflow.db")
    for key in ("loss", "val/acc"):
        assert mlflow_curve(client, run, key) == curve(ROWS, key)
    (twin,) = set(run.data.metrics) - {"loss", "val/acc", "acc_5", "_/up", "loss_nan"}
    assert len(run.data.metrics) == 6 and (run.data.metrics["acc_5"], run.data.metrics[twin]) == (0.5, 0.7)
    assert run.data.params == {"lr": "0.01", "model.width": "8", "workers": "0"}
    assert (run.info.status, run.info.run_name) == ("FINISHED", folder.name)
    assert [path.name for path in store.iterdir()] == ["mlflow.db"]
    assert not warnings(caplog)


@slow
def test_a_service_that_never_answers_holds_up_nothing(folder):
    """The test goes on only because `open` and `log` return while the request is still unanswered."""
    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    children = psutil.Process().children()
    with socket.create_server(("127.0.0.1", 0)) as server:
        logger = MLflow(f"http://127.0.0.1:{server.getsockname()[1]}", timeout=0.1)
        logger.open(RunInfo(folder, "foo", UID, CONFIG, 0, lambda: iter(ROWS)))
        with server.accept()[0]:
            for step in range(20_000):  # Far more than a pipe holds.
                logger.log(step, {"loss": 0.5})
            with pytest.raises(ConnectionError, match=r"not every row was delivered .*logger\.mlflow\.timeout"):
                logger.close("finished")
    assert generators == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    assert psutil.Process().children() == children


@slow
def test_a_failure_is_reported_and_the_rows_arrive_once_it_is_mended(folder, caplog):
    obstacle = folder / "tensorboard" / "events.out.tfevents.0.runner"
    obstacle.mkdir(parents=True)
    logger, count = TensorBoard(), 0
    logger.open(RunInfo(folder, "foo", UID, CONFIG, 0, lambda: iter([])))
    while not warnings(caplog):
        logger.log(count, {"loss": count})
        count += 1
        time.sleep(0.02)
    obstacle.rmdir()
    logger.close("finished")
    (message,) = warnings(caplog)
    assert "will try again" in message and obstacle.name in message
    assert tensorboard_curve(dashboard(folder), "loss") == [(step, step) for step in range(count)]


def test_constructors_import_no_library_and_write_nothing(tmp_path):
    script = (
        "import sys; from runner.logger import mlflow, tensorboard, wandb;"
        "mlflow.MLflow(), tensorboard.TensorBoard(), wandb.WandB();"
        "print({'mlflow', 'tensorboard', 'wandb', 'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "set()"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["TensorBoard", "WandB", "MLflow"])
@slow
def test_a_missing_extra_gives_the_install_command(tmp_path, name):
    library = name.lower()
    (tmp_path / library).mkdir()  # As these libraries leave in a project.
    script = f"from runner.logger.{library} import {name}; {name}()"
    command = [sys.executable, "-S", "-c", script]  # Without site-packages.
    result = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert f"RunnerError: logger={library} needs the {library} extra" in result.stderr
    assert f"pip install {library}" in result.stderr


@pytest.mark.parametrize(
    ("logger", "options", "message"),
    [
        (WandB, {"mode": "ofline"}, "Did you mean offline"),
        (WandB, {"tags": "baseline"}, "must be a list"),
        (MLflow, {"tags": ["a"]}, "must be a mapping"),
        (TensorBoard, {"timeout": "long"}, "logger.tensorboard.timeout must be a number"),
    ],
)
def test_bad_options_are_refused(logger, options, message):
    with pytest.raises(RunnerError, match=message):
        logger(**options)


EXPERIMENT = """
    import os, pathlib, random, time

    def main(run):
        state = run.state(total=0.0)
        for step in run.steps(run.cfg.steps):
            state.total += random.randrange(100)
            run.log(total=state.total)
            run.log(half=step / 2)
            while str(step) == os.environ.get("HOLD"):
                pathlib.Path("held").touch()
                time.sleep(0.05)
                if pathlib.Path("go").exists():
                    break
        return state.total
"""


@pytest.fixture
def counter(project):
    project.experiment("counter", EXPERIMENT, "steps: 8\ncheckpoint: {every_steps: 3}")
    return project


def held(project, *arguments):
    """Starts a run and waits until it has logged step 4, two steps past its checkpoint."""
    process = project.start("+exp=counter", *arguments, env={"HOLD": 4})
    wait_for(lambda: (project.dir / "held").exists() or process.code is not None)
    assert process.code is None, process.text
    return process


def count_points(database):
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection,
    ):
        return connection.execute("select count(*) from metrics").fetchone()[0]


@slow
def test_a_killed_run_resumes_into_one_history_in_every_logger(counter):
    loggers, database = "logger=[console,tensorboard,wandb,mlflow]", counter.dir / "runs/.mlflow/mlflow.db"
    process = held(counter, loggers)
    folder = counter.only_run()
    wait_for(lambda: count_points(database) == 10 and list(folder.glob("wandb/offline-run-*")))
    wait_for(lambda: (folder / "checkpoints" / "step-3.pt").exists())
    helpers = psutil.Process(process.pid).children(recursive=True)
    assert len(helpers) >= 3
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    wait_for(lambda: not any(map(is_alive, helpers)))

    text = counter.run("+exp=counter", loggers).text
    assert "half=3.5" in text and "half=0.5" not in text and "failed" not in text
    expected = stored_rows(folder)
    client, (run,) = mlflow_runs(database, "counter")
    for key in ("total", "half"):
        assert [step for step, _ in curve(expected, key)] == list(range(8))
        assert tensorboard_curve(dashboard(folder), key) == curve(expected, key)
        assert curve(wandb_rows(folder), key) == curve(expected, key)
        assert mlflow_curve(client, run, key) == curve(expected, key)
    assert run.info.status == "FINISHED"

    counter.run("+exp=counter", "directory.root=plain")
    assert stored_rows(counter.only_run("plain")) == expected


@slow
def test_media_reach_every_logger_once_through_a_resume(counter):
    logged = 'run.log(half=step / 2, **{"a/../x": Image(torch.full((2, 3), step / 7))}, w=Histogram([0, step]))'
    counter.edit("experiments/counter.py", "run.log(half=step / 2)", logged)
    counter.edit("experiments/counter.py", "def main", "import torch\nfrom runner import Histogram, Image\n\ndef main")
    loggers = "logger=[tensorboard,wandb,mlflow]"
    process = held(counter, loggers)
    folder = counter.only_run()
    os.kill(process.pid, signal.SIGTERM)
    (counter.dir / "go").touch()
    process.wait()
    text = counter.run("+exp=counter", loggers).text
    assert "failed" not in text and "delivered" not in text
    pictures = [each["path"].read_bytes() for each in load_run(folder).media["a/../x"]]
    assert len(set(pictures)) == 8

    board = dashboard(folder, images=0, histograms=0)
    assert [event.tensor_proto.string_val[2] for event in board.Tensors("a/../x")] == pictures
    assert [event.step for event in board.Tensors("w")] == list(range(8))
    sent, (files,) = wandb_rows(folder), folder.glob("wandb/offline-run-*/files")
    assert [(files / path).read_bytes() for _, path in curve(sent, "a/_/x.path")] == pictures
    assert [sum(counts) for _, counts in curve(sent, "w.values")] == [2] * 8
    client, (run,) = mlflow_runs(counter.dir / "runs/.mlflow/mlflow.db", "counter")
    copies = Path(client.download_artifacts(run.info.run_id, "media", str(counter.dir / "configs")))
    assert sorted(path.read_bytes() for path in copies.glob("*/*.png")) == sorted(pictures)
    assert len(list(copies.glob("w/*.json"))) == 8 and not (counter.dir / "mlruns").exists()


@slow
def test_a_signal_to_every_process_loses_no_row(counter):
    process = held(counter, "logger=tensorboard")
    folder = counter.only_run()
    wait_for(lambda: list(folder.glob("tensorboard/events.*")))
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        member.terminate()
    (counter.dir / "go").touch()
    result = process.wait()
    assert result.code == 143 and "delivered" not in result.text
    assert tensorboard_curve(dashboard(folder), "half") == [(step, step / 2) for step in range(5)]
    assert not any(map(is_alive, family))


@slow
def test_a_child_run_starts_with_its_parents_history(counter):
    counter.run("+exp=counter")
    parent = counter.only_run()
    counter.run(f"resume='{parent}'", "steps=10", "logger=tensorboard")
    (child,) = set(counter.runs()) - {parent}
    assert tensorboard_curve(dashboard(child), "half") == [(step, step / 2) for step in range(10)]


@slow
def test_a_failing_logger_stops_neither_training_nor_the_others(counter):
    code = """
    class Broken:
        def open(self, run): pass
        def log(self, step, values): raise ConnectionError("no route")
        def close(self, status): pass
    """
    counter.write("experiments/broken.py", code)
    counter.write("configs/logger/broken.yaml", "broken: {_target_: experiments.broken.Broken}")
    arguments = "logger=[broken,wandb,tensorboard]", "logger.wandb.mode=online"
    with socket.socket() as closed:  # Bound but not listening, so it refuses. There is no API key either.
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        text = counter.run("+exp=counter", *arguments, env={"WANDB_BASE_URL": address}).text
    assert text.count("no route") == text.count("logger wandb: failed") == 1
    assert record(counter.only_run())["status"] == "finished"
    assert len(tensorboard_curve(dashboard(counter.only_run()), "half")) == 8


@slow
def test_a_finished_run_sends_its_rows_once_the_library_can_take_them(counter):
    counter.edit(
        "experiments/counter.py", "def main(run):", "def main(run):\n    (run.dir / OBSTACLE).mkdir(parents=True)"
    )
    counter.edit(
        "experiments/counter.py", "def main", "OBSTACLE = 'tensorboard/events.out.tfevents.0.runner'\ndef main"
    )
    assert "TensorBoard lacks rows" in counter.run("+exp=counter", "logger=tensorboard").err
    folder = counter.only_run()
    (folder / "tensorboard/events.out.tfevents.0.runner").rmdir()
    assert not counter.run("+exp=counter", "logger=tensorboard").err
    assert tensorboard_curve(dashboard(folder), "half") == [(step, step / 2) for step in range(8)]


@slow
def test_the_password_in_a_servers_address_is_not_stored(folder, caplog):
    with socket.socket() as closed, pytest.raises(ConnectionError):
        closed.bind(("127.0.0.1", 0))
        attempt(MLflow(f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"), folder, [], ROWS)
    output = (folder / "mlflow/sender.log").read_text()
    assert "127.0.0.1" in output and "hunter2" not in output + caplog.text


class Ids(list):
    def open(self, run):
        self.append(run.uid)

    def log(self, step, values):
        pass

    def close(self, status):
        pass


def test_a_notebook_folder_keeps_its_id_until_it_is_deleted(folder):
    def uid():
        with Run(folder, loggers=[ids := Ids()]) as run:
            run.log(loss=1)
        return ids[0]

    first = uid()
    assert uid() == first
    shutil.rmtree(folder)
    assert uid() != first
    (folder / ".uid").unlink()  # As an earlier release left it.
    assert uid() == uuid.uuid5(uuid.NAMESPACE_URL, str(folder)).hex


class Tracking(BaseHTTPRequestHandler):
    """As much of MLflow's REST interface as a new run needs. It keeps the bodies of the batches."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.endswith("log-batch"):
            self.server.batches.append(body)
        info = {"run_id": UID, "run_uuid": UID, "experiment_id": "1", "status": "RUNNING", "lifecycle_stage": "active"}
        answer = json.dumps({"experiment": {"experiment_id": "1"}, "run": {"info": info}, "run_info": info}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@slow
def test_mlflow_gets_nothing_over_its_documented_limits(folder, caplog):
    config = {f"text{number}": "é" * 6000 for number in range(150)}
    row = {"step": 0} | {f"{'é' * 200}{number}": 1.0 for number in range(1500)}
    tags = {f"tag{number}": "é" * 6000 for number in range(30)}
    with ThreadingHTTPServer(("127.0.0.1", 0), Tracking) as server:
        server.batches = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        attempt(MLflow(f"http://127.0.0.1:{server.server_port}", tags=tags), folder, [], [row], config=config)
        server.shutdown()
    assert not warnings(caplog) and max(map(len, server.batches)) <= 10**6
    for kind, count, most, size in (("metrics", 1500, 1000, 9), ("params", 150, 100, 6000), ("tags", 30, 100, 5000)):
        batches = [json.loads(batch).get(kind, []) for batch in server.batches]
        sent = {entry["key"]: str(entry["value"]) for batch in batches for entry in batch}
        assert len(sent) == count and max(map(len, batches)) <= most
        assert all(len(key.encode()) <= 250 and len(value.encode()) <= size for key, value in sent.items())
