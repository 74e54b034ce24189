"""What follows the loops of a run that trains."""

from runner.loop.stack import Exit, Loop


class Listener:
    """On several ranks each call is made on all of them together."""

    def enter(self, loop: Loop, new: list[str]) -> None:
        """A loop begins, and no resume has moved it yet. `new` are the names of the objects that are new to it."""

    def iterated(self, loop: Loop) -> None:
        """An iteration has run to its end, and is not saved yet."""

    def stand(self, loop: Loop, was_moved: bool) -> None:
        """Before the next iteration, and after any save. A loop `was_moved` by its start or by a resume."""

    def leave(self, loop: Loop, how: Exit) -> None:
        """A loop has ended, and its end is not saved yet."""

    def finish(self) -> None:
        """The experiment's function has returned."""

    def close(self) -> None:
        """The run is over, for whatever reason."""
