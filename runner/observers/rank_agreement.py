"""In a run with microbatches, finds what differs between the ranks, and so depends on how many there are."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.errors import RunnerError
from runner.state.compilations import Compilations
from runner.state.entries import PATCH
from runner.state.ignoring import is_ignored

log = logging.getLogger("runner")


class RankAgreement:
    def __init__(self, ignored: set[str]) -> None:
        self.ignored = ignored
        self._said: set[str] = set()

    def is_ignored(self, name: str) -> bool:
        return is_ignored(name, self.ignored)

    def _that_matter(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if not self.is_ignored(name)}

    def check_values(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        """Refuses a logged or returned number that differs: the plain mean over the ranks is not the run's."""
        given = {(name, repr(v)) for each in by_rank for name, v in each.items() if isinstance(v, int | float)}
        counts = Counter(name for name, _ in given)
        if names := sorted(self._that_matter(name for name, count in counts.items() if count > 1)):
            raise RunnerError(
                f"{', '.join(names)} differs between the ranks, so it would be otherwise on another number of them.\n"
                "  Each rank sees only its own microbatches. Give values from inside that loop to run.average, and\n"
                f"  take their means from the row that run.log returns.\n"
                f"  If it may differ, as a time does: run.ignore({names[0]!r})"
            )

    def state_differs(self, shares: list[dict[str, Any]], compilations: Compilations) -> bool:
        """Each rank's state is saved, so the same number of them goes on exactly. Any other is refused."""
        found = self._that_matter(key[0] for share in shares for key in share["differences"] if key[0] != PATCH)
        if new := sorted(found - self._said):
            self._said.update(new)
            log.warning(
                "%s differs between the ranks, so the run can go on only with this number of them.\n"
                "  Each rank sees only its own microbatches. Change state outside that loop, and take means\n"
                "  with run.average. If it does not matter, name it in run.ignore.",
                ", ".join(new),
            )
        if compilations.follow_history and "torch.compile" not in self._said:
            self._said.add("torch.compile")
            log.warning(
                "torch.compile's kernels follow the shapes that each rank has met, so the run can go on only with\n"
                "  this number of ranks. For any number, give it dynamic=False, and pad the samples to a few shapes."
            )
        return bool(found) or compilations.follow_history
