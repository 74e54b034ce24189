"""Marks a run whose resume the check finds to differ from an unstopped run."""

from pathlib import Path
from typing import Any

from runner.inexact import inexact
from runner.observers.check.checker import Checker
from runner.observers.check.findings import Finding
from runner.observers.check.repeats import Repeats

_MOST_CAUSES = 12


class Exactness:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._repeats: Repeats | None = None
        self._found: dict[str, Finding] = {}

    def jump(self, saved: dict[str, Any], same_code: bool) -> None:
        """After each restore whose outcome lasts: what a loop on the way has lost, the code below it may have read."""
        for finding in self._checker.on_resume(saved.get("check", {}), same_code):
            self._found.setdefault(finding.path, finding)

    def arrive(self, saved: dict[str, Any], rows: Path | None) -> None:
        """`rows` is the metrics file, before it is cut back, if the same code wrote it."""
        found = list(self._found.values())[:_MOST_CAUSES]
        for each in found:
            inexact(f"{each.problem}, at step {saved['step']}.", f"  fix: {each.fix}")
        if not found and rows is not None:
            self._repeats = Repeats(rows, saved["history"]["length"])

    def compare(self, step: int, row: dict[str, Any]) -> None:
        if self._repeats is None or not self._repeats.rows:
            return
        if difference := self._repeats.difference({"step": step, **row}, self._checker.may_differ):
            advice = "`python -m runner verify` looks for the cause. If the metric may differ, name it in run.ignore."
            inexact(f"{difference}.", advice)

    def cut(self, path: str) -> None:
        name = path.partition("[")[0]
        problem = f"{name} was saved with an autograd graph, which no checkpoint holds, and a gradient flows into it"
        if name not in self._checker.foreseen:
            fix = "use a plain `for` for the loop that builds the graph, or keep the inputs and run the model again"
            self._checker.foreseen[name] = Finding(name, problem, fix)
            inexact(f"{problem}.", f"  fix: {fix}")
