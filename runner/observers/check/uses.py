"""The record that reading the source keeps: what is read before it is written, and what comes from a clock."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from runner.observers.check.snapshot import Slot, Snapshot
from runner.seeding.generators import GENERATORS

UNKNOWN: Any = object()
CLOCK, VARIES = 1, 2


class Value(NamedTuple):
    """What an expression gives: a live object if that can be told, and whether it comes from a clock or varies."""

    live: Any = UNKNOWN
    taint: int = 0


class Read(enum.Enum):
    PLAIN = enum.auto()
    OWN = enum.auto()
    """Only to work out its own next value."""
    RATE = enum.auto()
    """To divide by a time, or a time by it."""
    LOOKUP = enum.auto()
    """One key of a dict, or whether a set has a member."""


Written = dict[Slot, Value]


class Uses:
    def __init__(self, snapshot: Snapshot) -> None:
        self.written: Written = {}
        """What every path to here has written, so that a read no longer sees what was there before."""
        self.reads: list[tuple[Slot, Read]] = []
        self.clocked: set[Slot] = set()
        self.caches: set[Slot] = set()
        self.ordered: set[int] = set()
        """The ids of objects that are used whole, such as a set that is iterated over."""
        self.timed_metrics: set[str] = set()
        self.replaced: dict[Slot, int] = {}
        """Slots that hold a tracked object and are given a new one that is not tracked, with the line."""
        self.timing = False
        """Whether the code being read was called with a time, so that all that it writes is about time."""
        self._snapshot = snapshot

    def read(self, slot: Slot, live: Any = UNKNOWN, how: Read = Read.PLAIN) -> Value:
        clock = CLOCK if slot in self.clocked else 0
        if slot in self.written:
            return self.written[slot]
        self.reads.append((slot, how))
        return Value(live, clock)

    def write(self, slot: Slot, value: Value, surely: bool = True) -> None:
        if value.taint & CLOCK or self.timing:
            self.clocked.add(slot)
        if surely:
            self.written[slot] = value

    def _beneath(self, live: Any) -> Iterator[tuple[Slot, Any]]:
        waiting, seen = [live], {id(live)}
        while waiting:
            for slot, part in self._snapshot.below.get(id(waiting.pop()), ()):
                if slot not in self.written:
                    yield slot, part
                    if id(part) not in seen:
                        seen.add(id(part))
                        waiting.append(part)

    def read_all(self, live: Any, how: Read = Read.PLAIN) -> int:
        """Reads an object and all that it holds. Gives the taint of that."""
        slots = [slot for slot, _ in self._beneath(live)]
        self.reads += [(slot, how) for slot in slots]
        if how is Read.PLAIN:
            self.ordered.add(id(live))
        return CLOCK * ((id(live), "") in self.clocked) | VARIES * (id(live) in self._snapshot.saved.ids)

    def write_all(self, live: Any, generators: bool) -> None:
        """As `reset` and `clear` do. Resetting an environment leaves its generators as they are."""

        def holds_generator(value: Any) -> bool:
            return any(isinstance(part, GENERATORS) for part in (value, *(part for _, part in self._beneath(value))))

        slots = [] if isinstance(live, GENERATORS) and not generators else list(self._beneath(live))
        drawn = {id(part) for _, part in slots if not generators and holds_generator(part)}
        for slot, part in slots:
            if id(part) not in drawn and (slot[1] or slot[0] not in drawn):
                self.write(slot, Value(UNKNOWN, VARIES))

    def reclassify(self, since: int, how: Read, only: Slot | None = None) -> None:
        self.reads[since:] = [(slot, how if only in (None, slot) else was) for slot, was in self.reads[since:]]

    @contextlib.contextmanager
    def perhaps(self) -> Iterator[None]:
        """For code that may not run."""
        before = dict(self.written)
        yield
        self.written = self.join([before, self.written]) or before

    def join(self, paths: list[Written | None]) -> Written | None:
        """What all paths have written. None stands for a path that does not come this way."""
        reached = [path for path in paths if path is not None]
        if not reached:
            return None
        (first, *others), joined = reached, {}
        for slot, value in first.items():
            values = [value, *(path[slot] for path in others if path and slot in path)]
            if len(values) > len(others):
                same = all(each.live is value.live for each in values)
                for each in () if same else values:
                    self.read_all(each.live)
                taint = max(each.taint & CLOCK for each in values) | max(each.taint & VARIES for each in values)
                joined[slot] = Value(value.live if same else UNKNOWN, taint)
        return joined

    def carried(self) -> set[Slot]:
        """The slots whose present value matters: read again, and neither a timer nor a cache."""
        found: dict[Slot, set[Read]] = {}
        for slot, how in self.reads:
            found.setdefault(slot, set()).add(how)
        memos = {slot[0] for slot in self.caches if not slot[1] and Read.PLAIN not in found.get(slot, ())}
        timers = {slot[0] for slot in self.clocked if not slot[1]}
        return {
            slot
            for slot, how in found.items()
            if slot not in self.clocked
            and slot[0] not in timers
            and slot[0] not in memos
            and not (slot[1] and slot in self.caches)
            and not (Read.RATE in how and Read.PLAIN not in how)
        }
