"""Runs as commands show them: with secrets concealed, and one value from the environment always spelt one way."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from runner.config.concealing import Concealer
from runner.config.keys import setting
from runner.config.sameness import spelt
from runner.config.variables import holds
from runner.results.stored_run import StoredRun


class _Shown(StoredRun):
    def __init__(self, run: StoredRun, params: dict[str, Any], concealer: Concealer) -> None:
        command, error = run.record.command, run.record.error
        record = run.record.but(
            params=concealer.value(params),
            command=command and [concealer.override(str(word)) for word in command],
            error=error and concealer.mentions(error),
            result=concealer.value(run.record.result),
        )
        super().__init__(run.dir, record)
        self._run, self._concealer, self.in_clear = run, concealer, params

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(self._concealer.value(self._run.config))


def _aligned(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """One run may hold a digest where another holds the text itself, or has it as a secret."""
    params = [run.params for run in runs]
    digested: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for own in params:
        for key in (key for key, value in own.items() if isinstance(value, str | list) and "<oc.env:" in str(value)):
            digested[str(setting(own, "entry")), key][spelt(own[key])] = own[key]
    for (entry, key), values in digested.items():
        group = [
            (run, own) for run, own in zip(runs, params, strict=True) if key in own and setting(own, "entry") == entry
        ]
        others = {spelt(own[key]): (run, own[key]) for run, own in group}
        for text, (run, other) in others.items():
            same = [spelling for spelling, value in values.items() if spelling != text and holds(value, other, entry)]
            # A run that took a variable for a secret by its name alone had only one of these values.
            if len(same) == 1 or "secrets_by_name" not in run.record.migrated or "<secret:" not in text:
                for own in (own for _, own in group if spelt(own[key]) in same):
                    own[key] = other
    return params


class Showing:
    """For one who asks again and again. A run that is given again comes back as the same object."""

    def __init__(self) -> None:
        self._concealer, self._shown = Concealer(), dict[StoredRun, _Shown]()

    def __call__(self, runs: Sequence[StoredRun]) -> list[StoredRun]:
        before, self._shown = self._shown, {}
        for run, params in zip(runs, _aligned(runs), strict=True):
            known = before.get(run)
            self._shown[run] = known if known and known.in_clear == params else _Shown(run, params, self._concealer)
        return [self._shown[run] for run in runs]


def shown(runs: Sequence[StoredRun]) -> list[StoredRun]:
    return Showing()(runs)
