"""What `verify` puts into a run."""

from typing import TYPE_CHECKING, Any, Protocol

from runner.observers.view import View

if TYPE_CHECKING:
    from runner.loop.stack import Loop


class Probe(Protocol):
    """How `verify` watches a run."""

    def limit(self, view: View, loop: "Loop") -> int:
        """How many of the loop's iterations to run."""

    def longest_pass(self) -> int:
        """How many iterations of each epoch an attached trainer does."""

    def batch(self, loader: str, batch: Any) -> None: ...

    def boundary(self, view: View, loop: "Loop") -> bool:
        """Called when a loop begins, when a resume has arrived, and after each iteration.

        Says whether to save and `kill`.
        """

    def kill(self) -> None: ...
