"""Building a run's pieces, and calling its function."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from runner.config import pieces
from runner.config.concealing import Concealer
from runner.config.keys import Config, ours
from runner.config.resolving import REGISTER_EARLIER, place, resolve, stored_form, variables_hidden
from runner.config.schemas import typed
from runner.config.template import literal
from runner.device import available_cpus, layout
from runner.device.options import Auto, Cuda, like_before
from runner.device.wrong_card import watching_other_cards
from runner.directory.manifest import HYDRAS
from runner.directory.store import RunStore
from runner.drivers.context import Context
from runner.errors import RunnerError, suggest
from runner.inexact import inexact
from runner.launch import environment, hydra_job, preloaded
from runner.launch.job import Job
from runner.loader import Plain, Seeded
from runner.seeding import Fast
from runner.snapshot.importer import Importer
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


@dataclasses.dataclass
class Prepared(Generic[Driven]):
    call: Callable[[], Any]
    """Calls the experiment's function, and gives its result."""
    environment: dict[str, Any]
    """What `run.json` says of it."""
    driver: Driven | None
    """None for a script's function that takes no `run`."""


@contextlib.contextmanager
def prepared(
    job: Job,
    template: Config,
    folder: Path,
    record: dict[str, Any],
    context: Context,
    importer: Importer,
    drive: Callable[["Setup", Context], Driven],
    view: Path | None = None,
) -> Iterator[Prepared[Driven]]:
    """With a `view`, the run is only read, and the experiment is given that for its folder."""
    import torch

    from runner.kernels import stand_in_on
    from runner.run import Run

    home = folder.absolute()  # Before the experiment's module can change the working directory.
    path, writes = view or home, view is None
    masked, ranks, unseeded = place(resolve(template), str(path)), context.ranks, preloaded.has_drawn()
    settings, secrets = ours(masked), variables_hidden(template)[0]
    seeding = pieces.build("seeding", settings["seeding"])
    option = pieces.build("device", like_before(settings["device"], record.get("hardware")))
    gather, cards = (
        functools.partial(ranks.gather, "the choice of cards"),
        layout.that_matters(record, ranks.world_size),
    )
    if isinstance(option, Auto | Cuda) and ranks.world_size > 1:
        option.peers = layout.Peers(ranks.rank, gather, cards[ranks.rank][1] if cards else None)
    cpus = max((context.cpus or available_cpus()) // max(ranks.local_size, 1), 1)
    recorded = (record.get("hardware") or {}).get("threads")
    environment.set_threads(settings["device"].get("threads"), recorded, cpus)
    # Only rank 0's count is recorded, so a node with other CPUs would have another one after a resume.
    torch.set_num_threads(ranks.gather("the start", torch.get_num_threads())[0])
    seeding.apply(settings["seed"])
    ranks.fix_order_of_sums()
    with option.acquire(ranks.local_rank if ranks.world_size > 1 else None) as (device, reason):
        function, anew = _function(job, settings["entry"], importer, unseeded)
        stand_in_on(device)  # It allocates, and the experiment's module may set the allocator's variables.
        whole, run = None, None
        if job.hydra is not None:
            now = record["times"].get("launched") or job.began
            whole = job.hydra.placed(template, job.schemas, path, now, writes, anew)
            if writes and ranks.rank == 0:
                RunStore(path).keep(*hydra_job.files_of(whole), note=HYDRAS)
        else:
            hydra_job.point_output_at(path)
        drivers: list[Driven] = []

        described = environment.describe(device, ranks.world_size)
        if ranks.world_size > 1 and device.index is not None:
            described["hardware"]["layout"] = layout.describe(device.index, gather)

        def use_one_thread() -> None:
            is_free = settings["device"].get("threads", "auto") == "auto" and recorded is None
            if is_free and device.type == "cpu" and torch.get_num_threads() > 1:
                torch.set_num_threads(1)
                described["hardware"]["threads"] = 1
                context.report(hardware=described["hardware"])
                log.info("threads  1, as on any number of ranks. device.threads=N sets another number for all of them.")

        def start(setup: "Setup") -> Driven:
            stored = place(stored_form(template, job.sources.project), str(path))
            config = Concealer().value(storable(stored) if secrets or stored != masked else setup.config)
            shown = dataclasses.replace(setup, config=config)
            drivers.append(drive(shown, dataclasses.replace(context, cpus=cpus, use_one_thread=use_one_thread)))
            return drivers[0]

        if job.script is None or job.script.takes_run:
            config = place(resolve(template, reveal=True), str(path))
            rest = _other_pieces(ours(config), context, writes)
            cfg = typed(literal(config), {} if job.script else job.schemas)
            run = Run(home, cfg, seed=settings["seed"], device=device, seeding=seeding, **rest, _drive=start)
            run.dir = path
        else:
            seeding.apply(settings["seed"])
        others = f", {ranks.world_size} ranks" if ranks.world_size > 1 else ""
        log.info("run      %s", folder)
        log.info("device   %s (%s), %d threads%s", device, reason, described["hardware"]["threads"], others)
        log.info("seed     %d", settings["seed"])
        if secrets:
            log.info("secrets  %s (not stored, and no part of the run's identity)", ", ".join(secrets))
        if drivers and drivers[0].resumed and writes:
            environment.mark_changes(record, described)
            if isinstance(seeding, Fast) and device.type != "cpu":
                inexact("It was resumed under seeding=fast, whose kernels are not deterministic.")

        def call() -> Any:
            with run or contextlib.nullcontext(), hydra_job.leading(path):
                if job.hydra is None or whole is None:
                    return function(run)
                with watching_other_cards(device):
                    return job.hydra.call(functools.partial(function, **({"run": run} if run else {})), whole)

        yield Prepared(call, described, drivers[0] if drivers else None)


def _other_pieces(settings: Config, context: Context, logs: bool) -> dict[str, Any]:
    groups = pieces.group_nodes(settings)
    loader, policy, storage = (pieces.build(key, groups[key]) for key in ("loader", "checkpoint", "checkpoint.storage"))
    if context.probe and isinstance(loader, Seeded | Plain):
        loader.insists = False  # The count is `verify`'s, and not the user's.
    context.signals.grace_seconds = policy.grace_seconds
    nodes = pieces.logger_nodes(settings) if context.ranks.rank == 0 and logs else {}
    loggers = [pieces.build(key, node) for key, node in nodes.items()]
    return {"loader": loader, "checkpoint": policy, "storage": storage, "loggers": loggers}


def _function(job: Job, entry: str, importer: Importer, unseeded: bool) -> tuple[Callable[..., Any], bool]:
    """The experiment's function, and whether a script that this process had run has been loaded anew for it.

    That is needed when the run has other code, or when importing drew random numbers before there was a seed.
    """
    if job.script is not None:
        if job.script.function and not unseeded and preloaded.are_the_runs(importer, job.began):
            return job.script.function, False
        return job.script.load(importer), True
    if preloaded.has_configs_module(job.sources) and (
        "configs" not in sys.modules or unseeded or not preloaded.are_the_runs(importer, job.began)
    ):
        with preloaded.imported_anew(job.sources):
            preloaded.import_configs(job.sources)
    before = dict(os.environ)
    function = find_entry(entry, job.sources)
    for name in (name for name in dict.fromkeys(job.variables) if os.environ.get(name) != before.get(name)):
        raise RunnerError(f"The config has read {name}, which importing the entry has changed since.{REGISTER_EARLIER}")
    return function, False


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
