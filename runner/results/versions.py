"""Which runs were made by the same code, and from the same data."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from runner.directory.replacing import standing
from runner.errors import RunnerError
from runner.results.inputs import Facts, input_facts
from runner.results.stored_run import StoredRun
from runner.snapshot.imports import RunCode

CODE, INPUTS = "code", "inputs"
"""What `--over` and the tables call them."""


class Versions:
    """Of the code or of the data of one experiment's runs."""

    def __init__(self, facts: Mapping[StoredRun, Facts]) -> None:
        self._facts = facts
        values = defaultdict(set)
        for key, value in itertools.chain.from_iterable(each.items() for each in facts.values()):
            values[key].add(value)
        self._telling = sorted(key for key, each in values.items() if len(each) > 1)
        self.changed = list(dict.fromkeys(name for name, _ in self._telling))
        """The files of which the runs have used more than one version."""

    def split(self, runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
        """By a short hash of their version. A run need not have used all that the others of its version have."""
        if not self.changed:
            return {"": list(runs)}
        versions: list[Facts] = []
        own: dict[StoredRun, Facts] = {}
        for run in sorted(runs, key=lambda run: -len(self._facts[run])):
            facts = self._facts[run]
            fitting = (each for each in versions if facts and all(each.get(k, v) == v for k, v in facts.items()))
            own[run] = next(fitting, {})
            if facts and not own[run]:
                versions.append(own[run])
            own[run] |= facts
        found = defaultdict(list)
        for run in runs:
            found[self._name(own[run])].append(run)
        return found

    def _name(self, facts: Facts) -> str:
        values = repr(list(map(facts.get, self._telling)))
        return hashlib.sha256(values.encode()).hexdigest()[:6] if facts else "unknown"

    def pair(self) -> tuple[StoredRun, StoredRun]:
        """Two runs with different versions of the first changed file."""
        key = self._telling[0]
        first, second, *_ = {facts[key]: run for run, facts in self._facts.items() if key in facts}.values()
        return first, second


def versions_of(runs: Sequence[StoredRun]) -> dict[str, Versions]:
    """Under `CODE` and `INPUTS`. Comments and formatting make no other version of the code."""
    code: dict[StoredRun, Facts] = {run: {} for run in runs}
    data: dict[StoredRun, Facts] = {run: {} for run in runs}
    meanings: dict[str, str] = {}
    for run in runs:
        with contextlib.suppress(OSError, RunnerError):
            own = RunCode(standing(run.dir))
            for file, each in own.files.items():
                meaning = meanings.get(each.sha256) or meanings.setdefault(each.sha256, own.meaning(file))
                code[run][str(file), ""] = meaning
            facts = input_facts(run)
            code[run] |= facts[CODE]
            data[run] = facts["data"]
    _set_repeats_apart(data)
    return {CODE: Versions(code), INPUTS: Versions(data)}


def _set_repeats_apart(data: dict[StoredRun, Facts]) -> None:
    """Two seeds may read different files. Two runs of one config and seed that do so have had different data."""
    repeats = defaultdict(list)
    for run, facts in data.items():
        repeats[run.id].append(facts)
    for each in repeats.values():
        read = [(facts, dict(facts), set(facts.values())) for facts in each] if len(each) > 1 else []
        for (facts, _, values), (_, others, other_values) in itertools.permutations(read, 2):
            if values - other_values and other_values - values:  # A copy in another place is the same data.
                names = {name for name, _ in facts}
                facts.update({key: "unread" for key in others if key[0] not in names})
