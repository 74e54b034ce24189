"""What the adapters share: the loop, the rows, and the checks at the start."""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from runner.drivers.base import Driver
from runner.errors import MisuseError, RunnerError
from runner.loop.feeds import Turns
from runner.loop.iterations import Iterations
from runner.outputs.values import to_logged
from runner.spelling import GROUP

Version = tuple[int, int]


def numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {name if number == 1 else f"{name}{number}": each for number, each in enumerate(values, 1)}


def _flat(values: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{above}{key}/")
        else:
            yield f"trainer/{key}" if not above and key in ("step", "time") else f"{above}{key}", value


class Attachment:
    def __init__(self, driver: Driver, package: str, oldest: Version, newest: Version) -> None:
        """An adapter leans on how its library's loop is built, so it takes only the versions that it was tested on."""
        self.driver = driver
        version = importlib.import_module(package).__version__
        if not oldest <= tuple(map(int, version.split(".")[:2])) <= newest:
            wanted = f"{package}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
            raise RunnerError(
                f"run.attach cannot make {package} {version} exact.\n"
                f"  Install a version that it was tested on, with pip install '{wanted}', or leave the call out."
            )
        probe = driver.context.probe
        self.longest_pass: float = probe.longest_pass() if probe else math.inf
        """`verify` cuts the epochs short, so that it sees their ends."""
        driver.expect_posts()

    def refuse(self, what: str, remedy: str) -> RunnerError:
        return RunnerError(f"run.attach cannot make {what} exact.\n  {remedy}, or leave the call out.")

    def check_place(self, device_type: str, processes: int, for_device: str, for_ranks: str) -> None:
        """`for_device` and `for_ranks` say how this library is told of each."""
        device, ranks = self.driver.device, self.driver.ranks.world_size
        if processes != ranks:
            raise RunnerError(
                f"The trainer is set up for {processes} process(es), and the run has {ranks} rank(s).\n"
                f"  {for_ranks}. Several ranks are started with torchrun."
            )
        if device_type != device.type:
            raise RunnerError(
                f"The trainer is set up for {device_type}, and the run has taken {device}.\n"
                f"  Add {GROUP}device={device_type} to the command, or {for_device}."
            )

    def check_sums(self, options: Mapping[str, Any]) -> None:
        """DDP regroups its buckets after a process's first step, unless it looks for unused parameters. A sum of three
        or more terms then has another order after a resume."""
        is_regrouped = options.get("static_graph") or not options.get("find_unused_parameters")
        if is_regrouped and self.driver.ranks.world_size > 2:
            raise self.refuse(
                "DDP with static_graph=True or find_unused_parameters=False, on more than 2 ranks,",
                "Set find_unused_parameters=True, without static_graph",
            )

    def note_wrapper(self, model: nn.Module) -> None:
        model = getattr(model, "_orig_mod", model)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self.driver.state.parallel.add(model, replaces=True)

    def post(self, values: Mapping[str, Any]) -> None:
        """A row of what a row can hold. The rest, such as a tracker's own kind of table, is the trainer's alone."""
        row = {}
        for name, value in _flat(values):
            with contextlib.suppress(MisuseError):
                row[name] = to_logged(name, value)
        self.driver.post(row)

    @contextlib.contextmanager
    def loop(
        self, variables: dict[str, Any], total: int | None, has_more: Callable[[], bool], moved: Callable[[], None]
    ) -> Iterator[Iterations[None]]:
        """One loop for all epochs. The trainer's counters are among the `variables`, so a resume jumps once."""
        driver = self.driver
        with driver.state.registry.variables.lending(variables):
            driver.before_loop()
            yield Iterations(driver.loops, "step", Turns(total, has_more, moved))
