"""In a run with microbatches, names what differs between the ranks, and so depends on how many there are."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runner.observers.check.findings import is_clock_name, is_ignored

log = logging.getLogger("runner")


class Likeness:
    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self._said: set[str] = set()

    def _differ(self, names: Collection[str], remedy: str) -> bool:
        found = [name for name in names if not is_ignored(name, self.ignored) and not is_clock_name(name)]
        if new := sorted(set(found) - self._said):
            self._said.update(new)
            log.warning(
                "%s differs between the ranks, so it would be otherwise on another number of them.\n"
                "  Each rank sees only its own microbatches. %s If it does not matter, name it in run.ignore.",
                *(", ".join(new), remedy),
            )
        return bool(found)

    def values(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        numbers = [name for name, value in by_rank[0].items() if isinstance(value, int | float)]
        names = [name for name in numbers if len({repr(each.get(name)) for each in by_rank}) > 1]
        self._differ(names, "Give values from inside that loop to run.average.")

    def state_differs(self, shares: list[dict[str, Any]]) -> bool:
        names = {key[0] for share in shares for key in share["differences"]}
        return self._differ(names, "Change tracked state outside that loop, and take means with run.average.")
