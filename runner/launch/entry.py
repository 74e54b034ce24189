"""Building a run's pieces, and calling its function."""

import contextlib
import dataclasses
import importlib
import inspect
import logging
import os
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from runner.config import pieces
from runner.config.template import Config, literal, place
from runner.device import available_cpus
from runner.device.options import like_before
from runner.drivers.context import Context
from runner.errors import RunnerError, suggest
from runner.launch import environment
from runner.loader import Plain, Seeded
from runner.snapshot.sources import Sources

if TYPE_CHECKING:
    from runner.drivers.base import Driver, Setup
    from runner.run import Run

Driven = TypeVar("Driven", bound="Driver")
log = logging.getLogger("runner")


def find_entry(entry: str, sources: Sources) -> Callable[["Run"], Any]:
    name, _, attribute = entry.partition(":")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        package = str(error.name).rpartition(".")[0]
        places = sources.places(Path(*package.split(".")))
        known = {f"{package}.{found.name}".lstrip(".") for found in pkgutil.iter_modules(map(str, places))}
        raise RunnerError(
            f"entry is {entry}, but there is no module {error.name}. {suggest(str(error.name), known)}"
        ) from None
    except SyntaxError as error:
        where = f"{os.path.relpath(error.filename or name)}, line {error.lineno}"
        raise RunnerError(f"{where}: {type(error).__name__}: {error.msg}\n    {(error.text or '').strip()}") from None
    function: Any = getattr(module, attribute, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == name]
        raise RunnerError(f"entry is {entry}, but {name} has no function {attribute}. {suggest(attribute, own)}")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise RunnerError(f"{entry} must take one argument, the run: def {attribute}(run: Run)") from None
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise RunnerError(f"{entry} must be a plain function, with no yield and no async.")
    return function  # type: ignore[no-any-return]


@contextlib.contextmanager
def prepared(
    config: Config,
    folder: Path,
    record: dict[str, Any],
    context: Context,
    sources: Sources,
    drive: Callable[["Setup", Context], Driven],
) -> Iterator[tuple[Callable[["Run"], Any], "Run", Driven, dict[str, Any]]]:
    """The experiment's function, its `Run` and that one's driver, and what `run.json` says of the environment."""
    import torch

    from runner.run import Run

    path = folder.absolute()  # Before the experiment's module can change the working directory.
    config, ranks = place(config, str(path)), context.ranks
    groups = pieces.group_nodes(config)
    groups["device"] = like_before(groups["device"], record.get("hardware"))
    built = {key: pieces.build(key, node) for key, node in groups.items() if key not in ("directory", "snapshot")}
    if context.probe and isinstance(built["loader"], Seeded | Plain):
        built["loader"].insists = False  # The count is `verify`'s, and not the user's.
    nodes = pieces.logger_nodes(config) if ranks.rank == 0 else {}
    loggers = [pieces.build(key, node) for key, node in nodes.items()]
    context.signals.grace_seconds = built["checkpoint"].grace_seconds
    cpus = max((context.cpus or available_cpus()) // max(ranks.local_size, 1), 1)
    environment.set_threads(config["device"].get("threads"), (record.get("hardware") or {}).get("threads"), cpus)
    # Only rank 0's count is recorded, so a node with other CPUs would have another one after a resume.
    torch.set_num_threads(ranks.gather("the start", torch.get_num_threads())[0])
    built["seeding"].apply(config["seed"])
    ranks.fix_order_of_sums()
    with built["device"].acquire(ranks.local_rank if ranks.world_size > 1 else None) as (device, reason):
        function = find_entry(config["entry"], sources)
        drivers: list[Driven] = []

        def start(setup: "Setup") -> Driven:
            drivers.append(drive(setup, dataclasses.replace(context, cpus=cpus)))
            return drivers[0]

        run = Run(
            path,
            literal(config),
            seed=config["seed"],
            device=device,
            seeding=built["seeding"],
            loader=built["loader"],
            checkpoint=built["checkpoint"],
            loggers=loggers,
            storage=built["checkpoint.storage"],
            _drive=start,
        )
        now = environment.describe(run.device, ranks.world_size)
        others = f", {ranks.world_size} ranks" if ranks.world_size > 1 else ""
        log.info("run      %s", folder)
        log.info("device   %s (%s), %d threads%s", device, reason, now["hardware"]["threads"], others)
        log.info("seed     %d", config["seed"])
        if drivers[0].resumed:
            environment.warn_of_changes(record, now)
        yield function, run, drivers[0], now


def agreed(results: list[Any]) -> Any:
    """One result from every rank's, by the rule of `run.log`: each has scored only its own share of a loader."""
    from runner.outputs.means import combine

    if all(isinstance(result, dict) for result in results):
        return combine([({}, result) for result in results])
    return combine([({}, {"": result}) for result in results])[""]


def storable(result: Any) -> Any:
    from runner.outputs.values import to_json

    try:
        return to_json(result)
    except TypeError as error:
        log.warning("The result holds %s, which run.json cannot. Its repr is stored instead.", error)
        return repr(result)[:1000]
