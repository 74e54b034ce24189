"""The small duties of a run that trains, each at its own moments."""

from runner.drivers.base import Driver
from runner.errors import RunnerError
from runner.loop.stack import Exit, Loop
from runner.observers.listener import Listener
from runner.observers.mistakes import Mistakes
from runner.seeding import derive, seed_everything
from runner.spelling import KEY
from runner.state import modules


class Reseeding(Listener):
    """Of the ranks, and of cuDNN."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._has_rnn_dropout = driver, False

    def enter(self, loop: Loop, new: list[str]) -> None:
        driver = self._driver
        if new and driver.device.type == "cuda":
            self._has_rnn_dropout = modules.has_rnn_dropout(driver.state.registry.originals.values())
        if loop.key == (0,) and driver.ranks.rank and not driver.stepping.used:  # They build one model, and draw apart.
            seed_everything(derive(driver.setup.seed, driver.ranks.rank, 0) % 2**63)

    def stand(self, loop: Loop, was_moved: bool) -> None:
        if self._has_rnn_dropout:
            modules.reseed_cudnn(self._driver.device)


class Births(Listener):
    """Notes what is compiled, and lets go of the tracked objects and loaders that were made for one iteration."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._mistakes = driver, Mistakes()

    def enter(self, loop: Loop, new: list[str]) -> None:
        self._mistakes.enter(loop)
        self._driver.compilations.listen()

    def iterated(self, loop: Loop) -> None:
        registry, loaders = self._driver.state.registry, self._driver.loaders
        if registry.born_inside and (born := registry.born_in(loop.key)):
            self._mistakes.end_iteration(loop, born)
            everywhere = self._driver.ranks.gather("an iteration's end", registry.abandoned(born))
            registry.let_go(set(born).intersection(*everywhere))
        if loaders.born_inside:
            loaders.end_iteration(loop.position, loop.clock)
        if loop.inner and loop.more:
            self._driver.compilations.share()
            self._driver.loops.forget_all_but(self._driver.way())

    def close(self) -> None:
        self._driver.compilations.close()


class Inheritance(Listener):
    """Refuses a child run that has trained nothing beyond its parent's `step`."""

    def __init__(self, driver: Driver, step: int) -> None:
        self._driver, self._step, self._has_trained = driver, step, False

    def leave(self, loop: Loop, how: Exit) -> None:
        loops = self._driver.loops
        if len(loop.key) == 1 and not self._driver.replaying:
            self._has_trained |= loops.ended[loop.key].trained and loops.step != self._step

    def finish(self) -> None:
        if not self._has_trained:
            raise RunnerError(
                "The parent had done all of its training, so the new settings would train nothing.\n"
                f"  Make a loop longer too, or leave out {KEY}resume= to train from the start."
            )
