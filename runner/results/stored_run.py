"""A run as it lies in its folder."""

import re
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from runner.directory.media import pointer_in
from runner.directory.record import RunRecord
from runner.directory.replacing import standing
from runner.directory.rows import read_rows
from runner.directory.tags import Tags, read_tags
from runner.errors import RunnerError
from runner.files import retried, revive
from runner.mirror.views import View, view_at

T = TypeVar("T")


class StoredRun:
    """Each file is read once, on first use. Load a live run again to see how it has moved on."""

    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.dir = folder
        self.record = record
        """`run.json` as it is stored, but with the true status."""
        self._worked_out: dict[Hashable, Any] = {}

    def with_params(self, params: dict[str, Any]) -> "StoredRun":
        settled = StoredRun(self.dir, self.record.but(params=params))
        settled._worked_out = self._worked_out
        return settled

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """For what takes reading its history, so that a page that is kept current does not read that again."""
        if key not in self._worked_out:
            self._worked_out[key] = work()
        return self._worked_out[key]  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"StoredRun({self.place!r}, {self.status})"

    @property
    def view(self) -> View | None:
        """For a run that is read from a mirror. Its `dir` is then a temporary folder, without checkpoints."""
        return view_at(self.dir)

    @property
    def place(self) -> str:
        """Its folder, or its URL."""
        return str(self.view.address if self.view else self.dir)

    @property
    def has_begun(self) -> bool:
        """False for one that has only been submitted."""
        return bool(self.record.uid or self.record.times.get("updated"))

    @property
    def id(self) -> str:
        """The hash of the run's identity."""
        return self.record.id

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def status(self) -> str:
        """`queued`, `running`, `finished`, `stopped`, `paused`, `failed` or `died`."""
        return self.record.status

    @property
    def params(self) -> dict[str, Any]:
        """The keys that make the run's identity, flat and dotted."""
        return dict(self.record.params)

    @property
    def result(self) -> Any:
        """What the experiment's function returned."""
        return revive(self.record.result)

    @property
    def best(self) -> dict[str, Any] | None:
        """The `monitor`, `mode`, `score` and `step` of the best row, if there is one."""
        best = self.record.best
        return {**best, "score": revive(best.get("score"))} if best else None

    @cached_property
    def _tags(self) -> Tags:
        return read_tags(self.dir)

    @property
    def tags(self) -> list[str]:
        return list(self._tags.tags)

    @property
    def note(self) -> str:
        return self._tags.note

    @cached_property
    def config(self) -> dict[str, Any]:
        """The resolved config, as nested dicts."""
        import yaml  # Listing runs never needs it.

        path = standing(self.dir) / "config.yaml"
        try:
            config = yaml.safe_load(retried(path.read_bytes))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise RunnerError(f"{path} cannot be read: {error}") from None
        if not isinstance(config, dict):
            raise RunnerError(f"{path} cannot be read: it holds no mapping")
        return config

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each `log` call, ready for `pandas.DataFrame`."""
        return list(read_rows(standing(self.dir) / "metrics.jsonl"))

    @cached_property
    def media(self) -> dict[str, list[dict[str, Any]]]:
        """For each name under which images or histograms were logged, the `step`, `kind` and `path` of each."""
        found: dict[str, list[dict[str, Any]]] = {}
        folder = standing(self.dir)
        for row in self.metrics:
            for name, value in row.items():
                if pointer := pointer_in(value):
                    entry = {"step": row.get("step"), "kind": pointer.kind, "path": folder / pointer.path}
                    found.setdefault(name, []).append(entry)
        return found

    @cached_property
    def system(self) -> list[dict[str, Any]]:
        """A dict for each sample of speed and resource use."""
        return list(read_rows(standing(self.dir) / "system.jsonl"))

    @property
    def checkpoints(self) -> dict[str, Path]:
        """The files on disk now, by stem: `step-3` and `best-3-4` by step, then `best` and `latest`."""

        def order(path: Path) -> tuple[bool, list[int], str]:
            numbers = [int(digits) for digits in re.findall(r"\d+", path.stem)]
            return not numbers, numbers, path.stem

        paths = sorted((standing(self.dir) / "checkpoints").glob("[!.]*.pt"), key=order)
        return {path.stem: path for path in paths if path.exists()}
