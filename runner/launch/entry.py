"""Building a run's pieces, and calling its function."""

import contextlib
import dataclasses
import functools
import logging
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from runner.config import pieces
from runner.config.concealing import Concealer
from runner.config.keys import Config, ours
from runner.config.resolving import place, resolve, variables_hidden
from runner.config.schemas import typed
from runner.config.template import literal
from runner.device import available_cpus, layout
from runner.device.options import Auto, Cuda, like_before
from runner.directory.manifest import HYDRAS
from runner.directory.record import RunRecord
from runner.directory.store import RunStore
from runner.drivers.context import Context
from runner.inexact import inexact
from runner.launch import environment
from runner.launch.leader import leading
from runner.launch.spec import Loading, RunSpec
from runner.loader import Plain, Seeded
from runner.seeding import Fast
from runner.snapshot.importer import Importer
from runner.spelling import GROUP, KEY

if TYPE_CHECKING:
    from runner.drivers.base import Driver, Setup

Driven = TypeVar("Driven", bound="Driver")
log = logging.getLogger("runner")
_UNUSED = 624  # The position of a Mersenne Twister that has just been seeded. NumPy's starts one lower.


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
    spec: RunSpec,
    folder: Path,
    record: RunRecord,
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
    template, masked, ranks, unseeded = spec.template, place(spec.config, str(path)), context.ranks, _has_drawn()
    settings, secrets = ours(masked), variables_hidden(template)[0]
    seeding = pieces.build("seeding", settings["seeding"])
    option = pieces.build("device", like_before(settings["device"], record.hardware))
    gather, cards = (
        functools.partial(ranks.gather, "the choice of cards"),
        environment.recorded_cards(record, ranks.world_size),
    )
    if isinstance(option, Auto | Cuda) and ranks.world_size > 1:
        option.peers = layout.Peers(ranks.rank, gather, cards[ranks.rank][1] if cards else None)
    cpus = max((context.cpus or available_cpus()) // max(ranks.local_size, 1), 1)
    recorded = (record.hardware or {}).get("threads")
    environment.set_threads(settings["device"].get("threads"), recorded, cpus)
    # Only rank 0's count is recorded, so a node with other CPUs would have another one after a resume.
    torch.set_num_threads(ranks.gather("the start", torch.get_num_threads())[0])
    seeding.apply(settings["seed"])
    ranks.fix_order_of_sums()
    with option.acquire(ranks.local_rank if ranks.world_size > 1 else None) as (device, reason):
        loaded = spec.entry.load(
            spec, Loading(importer, unseeded, path, record.times.get("launched") or spec.began, writes)
        )
        stand_in_on(device)  # It allocates, and the experiment's module may set the allocator's variables.
        if writes and ranks.rank == 0:
            RunStore(path).keep(*loaded.files, note=HYDRAS)
        run = None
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
                log.info(
                    f"threads  1, as on any number of ranks. {KEY}device.threads=N sets another number for all of them."
                )

        def start(setup: "Setup") -> Driven:
            stored = place(spec.stored, str(path))
            config = Concealer().value(storable(stored) if secrets or stored != masked else setup.config)
            shown = dataclasses.replace(setup, config=config)
            drivers.append(drive(shown, dataclasses.replace(context, cpus=cpus, use_one_thread=use_one_thread)))
            return drivers[0]

        if spec.entry.takes_run:
            config = place(resolve(template, reveal=True), str(path))
            rest = _other_pieces(ours(config), context, writes)
            cfg = typed(literal(config), loaded.schemas)
            run = Run(home, cfg, seed=settings["seed"], device=device, seeding=seeding, **rest, _drive=start)
            run.dir = path
        else:
            seeding.apply(settings["seed"])
        others = f", {ranks.world_size} ranks" if ranks.world_size > 1 else ""
        log.info("run      %s", folder)
        log.info("device   %s (%s), %d threads%s", device, reason, described["hardware"]["threads"], others)
        log.info("seed     %d", settings["seed"])
        context.report(card=environment.card_of(device) + others)
        if secrets:
            log.info("secrets  %s (not stored, and no part of the run's identity)", ", ".join(secrets))
        if drivers and drivers[0].resumed and writes:
            environment.mark_changes(record, described)
            if isinstance(seeding, Fast) and device.type != "cpu":
                inexact(f"It was resumed under {GROUP}seeding=fast, whose kernels are not deterministic.")

        def call() -> Any:
            with run or contextlib.nullcontext(), leading(path):
                return loaded.call(run, device)

        yield Prepared(call, described, drivers[0] if drivers else None)


def _has_drawn() -> bool:
    """Whether this process has used a global generator since that was last seeded."""
    import numpy as np
    import torch

    fresh = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    position = np.random.get_state(legacy=False)["state"].get("pos", 0)  # type: ignore[call-overload]
    return (
        random.getstate()[1][-1] != _UNUSED or position < _UNUSED - 1 or not torch.equal(torch.get_rng_state(), fresh)
    )


def _other_pieces(settings: Config, context: Context, logs: bool) -> dict[str, Any]:
    groups = pieces.group_nodes(settings)
    loader, policy, storage = (pieces.build(key, groups[key]) for key in ("loader", "checkpoint", "checkpoint.storage"))
    if context.probe and isinstance(loader, Seeded | Plain):
        loader.insists = False  # The count is `verify`'s, and not the user's.
    context.signals.grace_seconds = policy.grace_seconds
    nodes = pieces.logger_nodes(settings) if context.ranks.rank == 0 and logs else {}
    loggers = [pieces.build(key, node) for key, node in nodes.items()]
    return {"loader": loader, "checkpoint": policy, "storage": storage, "loggers": loggers}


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
