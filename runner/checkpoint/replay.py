"""A resume: the experiment's function runs from the top, and each loop jumps to its newest checkpoint on the way."""

from runner.checkpoint.catalog import lying_in
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.manager import Manager
from runner.errors import RunnerError
from runner.position import Position, describe, plural, way_to
from runner.spelling import KEY


def _remedy() -> str:
    return (
        f"  Go on with the code that saved it ({KEY}code=saved), "
        f"or start a new run from its weights with {KEY}init_from=PATH."
    )


class Replay:
    def __init__(self, manager: Manager, target: Checkpoint) -> None:
        self._manager = manager
        self._aim_at(target)

    def _aim_at(self, target: Checkpoint) -> None:
        self.target, self.saved = target, target.meta
        self.position: Position = self.saved.position
        self.ended = dict(self.saved.ended)
        self._catalog = dict(self.saved.catalog)
        self._way = way_to(self.position, self.ended, self.saved.births)

    def is_open(self, loop: Position) -> bool:
        """Whether the target lies in a loop, at any depth."""
        return self.position[: len(loop)] == loop

    def passes(self, loop: Position) -> bool:
        """Whether a loop has stops on the way."""
        return loop in self._way

    def passes_earlier_work(self) -> bool:
        """Whether it runs iterations again that lie far behind the target."""
        return self.position[0] > 0 or bool(self.saved.births)

    def length(self, loop: Position) -> int | None:
        """How far a loop had come."""
        if loop in self.ended:
            return self.ended[loop].length
        return self.position[len(loop)] if self.is_open(loop) else None

    def enter(self, loop: Position, unit: str, total: int | None) -> None:
        was = self.saved.loops[len(loop) // 2]["unit"] if self.is_open(loop) else None
        was = self.ended[loop].unit if loop in self.ended else was
        if was not in (None, unit):
            raise RunnerError(
                f"The checkpoint counts {plural(str(was))}, and the loop now counts {plural(unit)}.\n{_remedy()}"
            )
        if (
            self.position == (*loop, total) and loop not in self.ended and total
        ):  # It was saved before its end was known.
            self._way[loop] = sorted({*self._way[loop], total - 1})

    def go_on_from_end(self, loop: Position) -> None:
        """Aims at the end of a top-level loop, and straight at it. What came after is to be done again."""
        length = self.length(loop) or 0
        target = self._read(loop, length, length)
        if target is None:
            raise RunnerError(
                f"Loop {loop[0] + 1} of the experiment is longer now, and the checkpoint of its end is no longer\n"
                f"  kept. Start a new run, or one from these weights with {KEY}init_from=PATH."
            )
        self._aim_at(target)
        self.ended.pop(loop, None)
        self._way = way_to(self.position, self.ended, self.saved.births)

    def jump(self, here: Position, skips: bool) -> Checkpoint | None:
        """The checkpoint to go on from, for a loop that stands at a boundary."""
        loop, count = here[:-1], here[-1]
        goal = next((stop for stop in self._way.get(loop, ()) if stop >= count), None)
        return None if goal is None else self._read(loop, count, goal if skips else count)

    def skip_to_end(self, here: Position) -> Checkpoint | None:
        """The same for a loop that has been left, perhaps sooner than the first time, as on a timer."""
        loop = here[:-1]
        length = self.ended[loop].length if loop in self.ended else here[-1]
        return self._read(loop, length, length)

    def _read(self, loop: Position, first: int, last: int) -> Checkpoint | None:
        if self.position[:-1] == loop and first <= self.position[-1] <= last:
            return self.target
        for step in lying_in(self._catalog, loop, first, last):
            checkpoint = self._manager.read_step(step)
            if checkpoint is not None and checkpoint.meta.position == self._catalog[step].position:
                return checkpoint
            del self._catalog[step]
        return None

    def lost(self) -> RunnerError:
        where = describe(self.saved.loops)
        return RunnerError(
            f"{self._manager.folder.parent} was saved at {where}, and the experiment's loops do not lead there now.\n"
            f"{_remedy()}"
        )
