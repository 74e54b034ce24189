"""Whether a resume that has arrived must prove itself, and the verdict when it has repeated its iteration."""

import logging

from runner.checkpoint.contents import CheckpointMeta
from runner.drivers.base import Driver
from runner.drivers.verdict import goes_on, judge
from runner.drivers.witness import Witness
from runner.inexact import is_marked

log = logging.getLogger("runner")


class Proof:
    def __init__(self, driver: Driver, witness: Witness, saved: CheckpointMeta, hints: list[str]) -> None:
        """Refuses a checkpoint that needs a witness and has none. `hints` are what may explain a difference."""
        self.saved, self._driver, self._witness, self._hints = saved, driver, witness, hints
        witness.expect(saved)
        self._excuse = self._find_excuse() if witness.expected else None
        self.may_refuse = bool(witness.expected) and self._excuse is None and not goes_on(driver)
        if not witness.expected:
            self._go_without_witness()

    def _go_without_witness(self) -> None:
        driver, loops = self._driver, self._driver.loops.open
        if driver.ranks.most("a resume", bool(self.saved.doubts and self._hints))[0]:
            hint = next(each for own in driver.ranks.gather("a resume", self._hints) for each in own)
            judge(driver, [f"The checkpoint has no witness, and {hint}"], excuse=self._find_excuse())
        elif self.saved.id == driver.context.id and (loops[-1].more or len(loops) > 1):
            log.info("That checkpoint has no witness, so this resume is not proved")

    def _find_excuse(self) -> str | None:
        if not self._driver.is_same_code(self.saved):
            return ", under code or settings that may have changed"
        if self._witness.expected and self._witness.has_other_threads:
            return ", on another number of threads"
        return "" if self._driver.ranks.most("a resume", is_marked())[0] else None

    def decide(self) -> None:
        step = self._witness.step
        if other := self._witness.differences():
            excuse = "" if self._excuse is None and is_marked() else self._excuse
            fault = f"Step {step} was repeated, and gave another result in {', '.join(other[:4])}"
            judge(self._driver, [fault], self._hints, excuse)
        else:
            log.info("The resume is proved: step %d was repeated, and gave the same bits", step)
