"""When the check looks, what it tells, and what it leaves in a checkpoint for the resume to compare."""

import contextlib
import functools
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any

from torch import nn

from runner.loop.frames import LoopCode
from runner.loop.stack import Loop
from runner.observers.check.findings import UNSET, Finding, Watched, describe, is_clock_name, is_ignored, show
from runner.observers.check.reading import read_on
from runner.observers.check.scopes import Project
from runner.observers.check.snapshot import Leaf, Route, Saved, Slot, Snapshot
from runner.observers.check.uses import Uses
from runner.observers.check.wrappers import find_wrapper
from runner.observers.view import View
from runner.state import kinds

log = logging.getLogger("runner")
_SHARE, _SHARE_AT_SAVES, _FIRST_SECONDS = 0.002, 0.005, 0.5
_MOST_FINDINGS, _MOST_CONSTANTS = 12, 16
_SAME_AGAIN = "build it from the same data and from seeded generators, or give it to run.track"
_CACHE = re.compile(r"(?i)cache|(?<![a-z])memo(?![a-z])")


@dataclass
class _Start:
    """How things stood when a loop began."""

    stamps: dict[Slot, Any]
    owners: set[Any]
    lines: dict[str, int]
    scope: str


@dataclass
class _Site:
    """What is known of one `for` statement."""

    looked: bool = False
    wrapper: Finding | None = None
    judged: dict[Route, tuple[Finding, bool]] = field(default_factory=dict)
    """The leaves that have changed in it, and whether each matters."""
    constants: list[Leaf] = field(default_factory=list)


class Checker:
    """It only reads, so it changes no bit. Looking is given a share of the run's time, whatever it costs."""

    def __init__(self, view: View, maker: CodeType | None, enabled: bool) -> None:
        self.ignored: set[str] = set()
        self.timed_metrics: set[str] = set()
        self.foreseen: dict[str, Finding] = {}
        """What the source shows will be lost, and may not have happened yet."""
        self.differences: list[tuple[Watched, str]] = []
        """What the resume found otherwise than it was, and how it is now."""
        self._view, self._project, self._enabled = view, Project(maker), enabled
        self._starts: dict[Loop, _Start] = {}
        self._sites: dict[LoopCode, _Site] = {}
        self._said: set[str] = set()
        self._failures: list[Finding] = []
        self._began, self._spent = time.monotonic(), 0.0

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except Exception as error:  # It reads objects of every kind, and must never be what ends a run.
            self._enabled, problem = False, "The check for state that is not tracked had failed"
            self._failures = [Finding("the check", problem, "`python -m runner verify` tests the resume instead")]
            log.warning("The check for state that is not tracked has failed, and is off for this run: %r", error)
        finally:
            self._spent += time.monotonic() - began

    def _affords(self, share: float, first: float = 0) -> bool:
        return self._view.verifying or self._spent <= first + share * (time.monotonic() - self._began)

    def _snapshot(self) -> Snapshot:
        loaders = self._view.loaders.loaders
        return Snapshot(
            self._project, self._project.frames(), Saved(self._view.state.registry, loaders.values()), loaders
        )

    def enter(self, loop: Loop) -> None:
        self._starts = {each: self._starts[each] for each in self._view.loops.open if each in self._starts}
        site = self._sites.setdefault(loop.code, _Site())
        if not self._enabled or (site.looked and len(loop.key) > 1 and not self._affords(_SHARE)):
            return
        with self._looking():
            self._project.include(loop.frame)
            snapshot = self._snapshot()
            scope = next((scope for scope in snapshot.frames if scope.frame is loop.frame), None)
            if scope is None:
                return
            lines = {scope.key: scope.frame.f_lineno for scope in snapshot.frames if scope.frame}
            self._starts[loop] = _Start(snapshot.stamps(), snapshot.owners, lines, scope.key)
            if not site.looked and (found := find_wrapper(self._project, snapshot.frames[-1])):
                place = f"{scope.place}, line {loop.frame.f_lineno}"
                problem = f"{found[0]} around the loop ({place}) keeps its own count, which a resume does not restore"
                site.wrapper = Finding(found[0], problem, found[1])
                self._warn([site.wrapper])

    def boundary(self, loop: Loop) -> None:
        """Worth calling after iterations 1, 2, 4, 8 and so on, and after each that held loops."""
        # A top-level loop gets its look at a save at the latest. An inner one may never hold a save.
        first = len(loop.key) > 1 and not self._sites[loop.code].looked
        if self._enabled and loop in self._starts and (first or self._affords(_SHARE)):
            with self._looking():
                self._warn(self._look(loop, self._snapshot()))

    def _look(self, loop: Loop, snapshot: Snapshot) -> list[Finding]:
        """Judges what has changed since a loop began, and gives what matters."""
        start, site = self._starts[loop], self._sites[loop.code]
        changed = {
            slot: leaf
            for slot, leaf in snapshot.leaves.items()
            if slot[0] in start.owners
            and leaf.route not in site.judged
            and start.stamps.get(slot, start) != snapshot.stamp(slot, leaf.value)
        }
        if changed or not site.looked:
            uses = self._read(start, snapshot)
            carried = uses.carried()
            for slot, leaf in sorted(changed.items(), key=lambda pair: pair[0] in carried):  # Two may share a route.
                if not self._is_excused(slot, leaf, uses):
                    finding = describe(slot, leaf, start.stamps.get(slot, ...), snapshot)
                    site.judged[leaf.route] = finding, slot in carried
                else:
                    site.judged[leaf.route] = Finding("", "", ""), False
            if not site.looked:
                self._foresee(site, snapshot, uses, carried)
        site.looked = True
        return [
            finding
            for route, (finding, matters) in site.judged.items()
            if matters and not self._ignores(route, snapshot)
        ]

    def _read(self, start: _Start, snapshot: Snapshot) -> Uses:
        uses = read_on(snapshot, start.lines, start.scope)
        self.timed_metrics |= uses.timed_metrics
        return uses

    def _foresee(self, site: _Site, snapshot: Snapshot, uses: Uses, carried: set[Slot]) -> None:
        for slot, line in uses.replaced.items():
            leaf = snapshot.leaves[slot]
            if slot in carried and leaf.above is None:
                finding = describe(slot, leaf, ..., snapshot)
                self.foreseen[leaf.path] = finding._replace(problem=f"{finding.problem} (line {line})")
        arrays = (leaf for slot, leaf in snapshot.leaves.items() if slot in carried and not slot[1])
        constant = (
            leaf
            for leaf in arrays
            if isinstance(leaf.value, (nn.Module, *kinds.ARRAYS)) and leaf.route not in site.judged
        )
        site.constants = [leaf._replace(value=None, above=None) for leaf in constant][:_MOST_CONSTANTS]

    def _is_excused(self, slot: Slot, leaf: Leaf, uses: Uses) -> bool:
        name, holder = leaf.route[-1].lstrip("."), type(leaf.above.value) if leaf.above else object
        remembered = isinstance(getattr(holder, name, None), functools.cached_property)
        registry = self._view.state.registry
        # A resume passes through the iteration that made a loader, or tracked something.
        tracked = (registry.objects[name] for name, born in registry.born.items() if len(born) > 1)
        value = vars(leaf.value) if type(leaf.value) is SimpleNamespace else leaf.value
        if slot[1] and any(
            each is value or each is leaf.value for each in (*tracked, *self._view.loaders.made_inside())
        ):
            return True
        return slot in uses.clocked or remembered or bool(_CACHE.search(leaf.path)) or kinds.is_timestamp(leaf.value)

    def _ignores(self, route: Route, snapshot: Snapshot) -> bool:
        """By its own path, or since an object on it is ignored under another."""
        if not self.ignored or is_ignored("".join(route[1:]), self.ignored):
            return bool(self.ignored)
        routes = ((key, *re.findall(r"^\w+|\.\w+|\[.*?\]", name)) for name in self.ignored for key in snapshot.scopes)
        found = (snapshot.follow(each)[1] for each in routes if len(each) > 1)
        ignored = {id(value) for value in found if not isinstance(value, kinds.VALUES)}
        return any(id(snapshot.follow(route[:n])[1]) in ignored for n in range(2, len(route) + 1))

    def _warn(self, findings: list[Finding]) -> None:
        """One warning for all that is new, and one finding for each line that mends it."""
        new: dict[str, Finding] = {}
        for finding in sorted(findings, key=lambda each: each.path.count("[")):
            if finding.fix + _root(finding) not in self._said and not is_ignored(finding.path, self.ignored):
                self._said.add(finding.fix + _root(finding))
                new[finding.path] = finding
        if new and self._view.saves:
            log.warning(
                "A resume would not be exact:\n  %s\n  If one does not matter, say so: run.ignore(%r)",
                "\n  ".join(map(str, list(new.values())[:_MOST_FINDINGS])),
                next(iter(new)),
            )

    def at_save(self, thorough: bool) -> dict[str, Any]:
        """What a checkpoint records for the resume. A `thorough` look is made whatever it costs."""
        loops, lost = self._view.loops.open, self._view.state.registry.lost
        remedy = "keep plain data there, or give the object that holds it state_dict() and load_state_dict()"
        known = [Finding(path, problem, remedy) for path, problem in lost.items()]
        sites = [self._sites[loop.code] for loop in loops]
        known += [site.wrapper for site, loop in zip(sites, loops, strict=True) if site.wrapper and loop.count]
        known = [finding for finding in known if not is_ignored(finding.path, self.ignored)]
        watched: list[Watched] = []
        found: list[Finding] = []
        looks = thorough or self._affords(_SHARE_AT_SAVES, _FIRST_SECONDS)
        if self._enabled and (looks or any(matters for site in sites for _, matters in site.judged.values())):
            with self._looking():
                snapshot = self._snapshot()
                for loop in (loop for loop in loops if loop in self._starts and looks):
                    found = self._look_now(loop, snapshot, innermost=loop is loops[-1], watched=watched)
                watched += self._watched(sites, snapshot)
        self._warn([*found, *known])
        return {
            "watched": [(*each[:3], tuple(each.finding), each.matters) for each in watched],
            "lost": [tuple(each) for each in (*known, *self._failures)],
        }

    def _look_now(self, loop: Loop, snapshot: Snapshot, innermost: bool, watched: list[Watched]) -> list[Finding]:
        if innermost:
            return self._look(loop, snapshot)
        # An outer loop is in mid-iteration, where things may stand otherwise than at its end. Only a resume can tell.
        site = self._sites[loop.code]
        self._sites[loop.code] = passing = _Site(True, judged=dict(site.judged))
        try:
            self._look(loop, snapshot)
        finally:
            self._sites[loop.code] = site
        passing.judged = {route: each for route, each in passing.judged.items() if route not in site.judged}
        site.judged |= {route: each for route, each in passing.judged.items() if not each[1]}
        watched += self._watched([passing], snapshot)
        return []

    def _watched(self, sites: list[_Site], snapshot: Snapshot) -> Iterator[Watched]:
        judged: dict[Route, tuple[Finding, bool]] = {}
        for site in sites:
            for leaf in site.constants:
                problem = f"{leaf.path} ({leaf.place}) is built otherwise than the first time"
                judged[leaf.route] = Finding(leaf.path, problem, _SAME_AGAIN), True
        for site in sites:
            judged |= {
                route: each
                for route, each in site.judged.items()
                if each[1] or (self._view.verifying and each[0].path and route not in judged)
            }
        for route, (finding, matters) in judged.items():
            reached, value = snapshot.follow(route)
            if reached and not self._ignores(route, snapshot):
                yield Watched(route, snapshot.mark(value), show(value), finding, matters)

    def on_resume(self, record: dict[str, Any], same_code: bool) -> list[Finding]:
        """Compares what has come back with what was there. Gives what is known to differ."""
        found = [Finding(*each) for each in record.get("lost", ())]
        watched = [Watched(*each[:3], Finding(*each[3]), each[4]) for each in record.get("watched", ())]  # type: ignore[call-arg]
        reordered, before = self._view.state.registry.reordered, len(self.differences)
        if self._enabled and (watched or reordered):
            with self._looking():
                snapshot = self._snapshot()
                for was in (each for each in watched if same_code or each.finding.fix != _SAME_AGAIN):
                    reached, value = snapshot.follow(was.route)
                    if (snapshot.mark(value) != was.mark if reached else same_code) and not self._ignores(
                        was.route, snapshot
                    ):
                        self.differences.append((was, show(value) if reached else UNSET))
                found += self._out_of_order(reordered, snapshot)
        self.foreseen |= {finding.path: finding for finding in found}
        for was, now in (each for each in self.differences[before:] if each[0].matters):
            found.append(was.finding._replace(problem=f"{was.finding.problem}: it was {was.shown}, and is now {now}"))
        found = [finding for finding in found if not is_ignored(finding.path, self.ignored)]
        self._said.update(finding.fix + _root(finding) for finding in found)
        return list({finding.fix + _root(finding): finding for finding in reversed(found)}.values())[::-1]

    def _out_of_order(self, sets: list[set[Any]], snapshot: Snapshot) -> Iterator[Finding]:
        starts = [self._starts[loop] for loop in self._view.loops.open if loop in self._starts]
        used = self._read(starts[-1], snapshot).ordered if sets and starts else set()
        for address, value in self._view.state.registry.originals.items():
            if id(value) in used and any(value is each for each in sets):
                path = kinds.spell(address)
                problem = (
                    f"the set {path} has come back with its members in another order, and the code goes by that order"
                )
                yield Finding(path, problem, "take its members from sorted(...), or use a dict or a list")

    def clocks(self) -> set[Slot]:
        """The slots that the open loops fill from a clock. It also learns which metrics come from one."""
        found: set[Slot] = set()
        with self._looking():
            starts = [self._starts[loop] for loop in self._view.loops.open if loop in self._starts and self._enabled]
            snapshot = self._snapshot() if starts else None
            for start in starts:
                found |= self._read(start, snapshot).clocked if snapshot else set()
        return found

    def may_differ(self, metric: str) -> bool:
        if metric not in self.timed_metrics and not is_clock_name(metric) and not is_ignored(metric, self.ignored):
            self.clocks()
            return metric in self.timed_metrics
        return True


def _root(finding: Finding) -> str:
    return re.split(r"[.\[]", finding.path)[0]
