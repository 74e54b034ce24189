"""Which files a trainer has written for this run. They outlast a kill, and so may be newer than the checkpoint."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.directory import journal
from runner.drivers.base import Driver
from runner.inputs import audit


class Journal:
    def __init__(self, driver: Driver, folder: Path) -> None:
        """`folder` is the run's, as the experiment knows it."""
        self._driver, self._home, self._folder = driver, driver.setup.folder, folder
        with audit.unheard():
            self._known = journal.read(self._home)
        self._own: set[str] = set()
        self._chosen: dict[str, int] = {}

    def _name(self, path: Any) -> str:
        """A run's folder may be moved."""
        name = os.path.realpath(path)
        for folder in (self._folder, self._home):
            name = name.removeprefix(os.path.realpath(folder) + os.sep)
        return name

    def _keep(self) -> None:
        if self._driver.trains and self._driver.ranks.rank == 0:
            self._driver.context.ownership.check()
            with audit.unheard():
                journal.write(self._home, self._known)

    def before_write(self, path: Any) -> None:
        self._own.add(name := self._name(path))
        if self._known["written"].get(name, journal.EARLIER) == journal.EARLIER:
            self._known["written"][name] = self._driver.loops.step
            self._keep()

    def is_ahead(self, path: Any) -> bool:
        """Whether only work that is now being done again has written it. An unstopped run would not find it here."""
        name = self._name(path)
        return name not in self._own and self._known["written"].get(name, -1) >= self._driver.loops.step

    def hide_ahead(self) -> None:
        """Until the next loop begins, those have other names, so the code above it finds what it did the first time."""
        if self._driver.trains and not self._driver.loops.open:
            self._driver.undo_above_loop.append(functools.partial(self._rename, False))
            self._rename(True)
            self._driver.ranks.most("run.attach")

    def _rename(self, hides: bool) -> None:
        for name in self._known["written"] if self._driver.ranks.rank == 0 else ():
            shown = self._home / name
            hidden = shown.with_name(f".hidden-{shown.name}")
            source, target = (shown, hidden) if hides and self.is_ahead(shown) else (hidden, shown)
            if source.exists() and not target.exists():
                with audit.unheard():
                    source.rename(target)

    def first_choice(self, subject: str, choose: Callable[[], Any]) -> Any:
        """What `choose` gave when the run first came here."""
        here = f"{subject} at {self._driver.loops.here}"
        self._chosen[here] = count = self._chosen.get(here, 0) + 1
        choices = self._known["choices"]
        if (key := f"{here} {count}") not in choices:
            choices[key] = choose()
            self._keep()
        return choices[key]
