"""`logger=mlflow`."""

import functools
import json
import logging
import os
import re
import shlex
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import RunnerError
from runner.logger.sender import Feed, Sender, require
from runner.spelling import KEY

__all__ = ["MLflow"]

__all__ = ["MLflow"]

# What every MLflow store takes, in bytes. A request may have 1 MB, some of which goes to its frame.
_KEY, _PARAMETER, _TAG, _EXPERIMENT, _REQUEST = 250, 6000, 5000, 500, 900_000


class MLflow(Sender):
    """Sends the config, the numbers and the media to a tracking server, or to a SQLite file in `folder`."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        tags: Mapping[str, Any] | None = None,
        folder: str = "runs/.mlflow",
        timeout: float = 60,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise RunnerError(f"{KEY}logger.mlflow.tags must be a mapping such as {{team: vision}}, not {tags!r}")
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        super().__init__(
            "mlflow",
            _send,
            timeout,
            uri=uri and str(uri),
            experiment=experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            tags=tags or {},
            folder=os.path.abspath(os.path.expanduser(str(folder))),
        )
        if not uri or str(uri).startswith("sqlite:"):
            require("mlflow", "sqlalchemy", "alembic")  # mlflow-skinny comes without them.


def _send(feed: Feed) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # The helper's own retry first asks what arrived, and tells the user at the first failure.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

    uri = feed.options["uri"] or _address(Path(feed.options["folder"], "mlflow.db"))
    if uri.startswith("sqlite:///") and "?" not in uri:
        _create_database(uri)
    client = MlflowClient(uri)
    run = _find_or_create_run(client, feed)
    run_id = run.info.run_id
    if not feed.options["uri"]:
        feed.say(logging.INFO, f"mlflow ui --backend-store-uri {shlex.quote(uri)}")
    client.update_run(run_id, status="RUNNING")
    # MLflow refuses to change a parameter, and a resume may change one such as the number of workers.
    params = {_key(key): _cut(str(value), _PARAMETER) for key, value in _flatten(feed.config)}
    for part in _requests([Param(k, v) for k, v in params.items() if k not in run.data.params]):
        client.log_batch(run_id, params=part)
    tags = {_key(key): _cut(str(value), _TAG) for key, value in feed.options["tags"].items()}
    for part in _requests([RunTag(k, v) for k, v in tags.items() if k not in run.data.tags]):
        client.log_batch(run_id, tags=part)

    # Points cannot be deleted, so those that a crash left past the checkpoint stand for their repeats.
    stored = Counter((key, point.step) for key in run.data.metrics for point in client.get_metric_history(run_id, key))
    last_step, stamp, curve = None, 0, _Curves()
    uploaded = functools.cache(lambda place: {each.path for each in client.list_artifacts(run_id, place)})
    for rows in feed.batches():
        points, files = [], []
        for row in rows:
            step, now = row.pop("step"), int(row.pop("time") * 1000)
            # Equal values at one step and millisecond would be merged.
            last_step, stamp = step, max(now, stamp + 1) if step == last_step else now
            files += [path for _, _, path in feed.take_media(row)]
            for key, value in _flatten(row):
                if not isinstance(value, int | float):
                    continue
                if stored[curve[key], step]:
                    stored[curve[key], step] -= 1
                else:
                    points.append(Metric(curve[key], float(value), stamp, step))
        for part in _requests(points):
            client.log_batch(run_id, metrics=part)
        for path in files:
            place = path.parent.relative_to(feed.folder.parent).as_posix()
            if f"{place}/{path.name}" not in uploaded(place):
                client.log_artifact(run_id, str(path), place)
    client.set_terminated(run_id, {"finished": "FINISHED", "failed": "FAILED"}.get(feed.status, "KILLED"))


class _Curves(dict[str, str]):
    """MLflow's name for each of ours. Of two that it would spell alike, the later one gets a checksum."""

    def __missing__(self, name: str) -> str:
        key = _key(name)
        self[name] = _with_checksum(key, name) if key in self.values() else key
        return self[name]


def _requests(entries: list[Any]) -> Iterator[list[Any]]:
    """Splits by size. MLflow's client splits only by number."""
    part: list[Any] = []
    room = _REQUEST
    for entry in entries:
        size = len(json.dumps([entry.key, entry.value])) + 150  # The fields' names, a time and a step.
        if size > room:
            yield part
            part, room = [], _REQUEST
        part.append(entry)
        room -= size
    if part:
        yield part


def _address(path: Path) -> str:
    from sqlalchemy.engine import URL

    return str(URL.create("sqlite", database=str(path)))


def _create_database(uri: str) -> None:
    """Creates a SQLite store whole or not at all.

    MLflow builds its tables in many steps, and a kill among them would spoil the file for every later run.
    """
    from mlflow import MlflowClient
    from sqlalchemy.engine import make_url

    path = Path(make_url(uri).database or ".").absolute()
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        fresh = Path(scratch, path.name)
        MlflowClient(_address(fresh)).search_experiments()
        try:
            os.link(fresh, path)
        except OSError:  # Another run was first, or the filesystem has no hard links.
            if not path.exists():
                fresh.rename(path)


def _find_or_create_run(client: Any, feed: Feed) -> Any:
    from mlflow.exceptions import MlflowException

    name = _cut(str(feed.options["experiment"] or feed.name), _EXPERIMENT)
    if client.get_experiment_by_name(name) is None:
        # Left to itself, a SQLite store keeps its files in ./mlruns, wherever that is.
        files = None if feed.options["uri"] else Path(feed.options["folder"], "artifacts").as_uri()
        try:
            client.create_experiment(name, artifact_location=files)
        except MlflowException:
            if client.get_experiment_by_name(name) is None:  # Otherwise another job of the sweep was first.
                raise
    experiment = client.get_experiment_by_name(name).experiment_id
    for run in client.search_runs([experiment], f"tags.runner_uid = '{feed.uid}'"):
        return run
    return client.create_run(experiment, tags={"runner_uid": feed.uid}, run_name=_cut(feed.folder.parent.name, _KEY))


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _key(name: str) -> str:
    """The nearest name that MLflow takes. One that it refuses would lose the whole batch."""
    parts = re.sub(r"[^/\w.\- ]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    # Long names tend to differ at their ends, and two that were cut alike would share a curve.
    return key if len(key.encode()) <= _KEY else _with_checksum(key, key)


def _with_checksum(key: str, of: str) -> str:
    return f"{_cut(key, _KEY - 9)}_{zlib.crc32(of.encode(errors='replace')):08x}"
