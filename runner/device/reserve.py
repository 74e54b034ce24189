"""Choosing a card and claiming it in one step, after waiting for room if need be."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator

from runner.device import nvml
from runner.device.choice import Gpus, explain, least_loaded, narrow, of_model, parse_gpus
from runner.device.claims import Claims
from runner.device.layout import Peers
from runner.device.nvml import GIB, Card
from runner.errors import RunnerError, require_number
from runner.spelling import GROUP, KEY, PROGRAM

POLL_SECONDS = 1
SETTLE_SECONDS = 30


def _job() -> str:
    """A name that the ranks of one job share, and no other live job does."""
    if "MASTER_PORT" in os.environ:
        names = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    elif "SLURM_STEP_ID" in os.environ:
        names = ["SLURM_JOB_ID", "SLURM_STEP_ID"]
    else:
        return str(os.getppid())
    parts = [os.environ.get(name, "") for name in names]
    with contextlib.suppress(OSError):  # Two containers can each have a 127.0.0.1:29500.
        parts.append(os.readlink("/proc/self/ns/net"))
    return ":".join(parts)


def _too_many_ranks(ranks: int, cards: int) -> RunnerError:
    return RunnerError(
        f"{ranks} ranks on this machine need a GPU each, with only {cards} on offer.\n"
        f"  Lower --nproc-per-node, widen {KEY}device.gpus or CUDA_VISIBLE_DEVICES, or use {GROUP}device=cpu."
    )


def _left_for_rank(cards: list[Card], claims: Claims, local_rank: int) -> list[Card]:
    size = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = max(local_rank + 1, int(size) if size.isdecimal() else 0)
    # With --gpus-per-task or --gpu-bind, Slurm shows each task its own cards alone.
    bound = "SLURM_LOCALID" in os.environ and (len(cards) == 1 or not size)
    if ranks > len(cards) and not bound:
        raise _too_many_ranks(ranks, len(cards))
    if not claims.working:
        return [cards[local_rank % len(cards)]]
    left = [card for card in cards if not claims.pids(f"{_job()}/{card.uuid}")]
    if not left:
        raise _too_many_ranks(max(ranks, len(cards) + 1), len(cards))
    return left


def _worth_waiting_for(cards: list[Card], min_free_gb: float) -> list[Card]:
    cards = [card for card in cards if card.mode != "prohibited"]
    if not cards:
        raise RunnerError(
            f"The compute mode of every GPU on offer is PROHIBITED. Use other cards, or {GROUP}device=cpu."
        )
    largest = max(card.total or math.inf for card in cards) / GIB
    if min_free_gb > largest:
        raise RunnerError(
            f"{KEY}device.min_free_gb={min_free_gb:g} can never be met. Lower it: "
            f"the largest GPU on offer has {largest:.1f} GiB in all."
        )
    return cards


@contextlib.contextmanager
def claim(
    read_cards: Callable[[], list[Card]],
    min_free_gb: float,
    local_rank: int | None = None,
    model: str | None = None,
    peers: Peers | None = None,
) -> Iterator[tuple[Card, str]]:
    """Holds the least-loaded of the cards that `read_cards` reads, and gives it with the reason.

    If there are cards of `model`, it waits for one of them rather than take another. So it does for the card that
    this rank had before.
    """
    with contextlib.closing(Claims()) as claims:
        waiting = False
        settles: dict[tuple[str, int], float] = {}
        while True:
            offered = cards = _worth_waiting_for(read_cards(), min_free_gb)  # NVML can be slow: not while others queue.
            with claims.turn():
                if local_rank is not None:
                    cards = _left_for_rank(cards, claims, local_rank)
                others, cards = len(cards), of_model(cards, model, min_free_gb)
                cards = [card for card in cards if peers and card.index == peers.before] or cards
                claimed_by = {card.uuid: claims.pids(card.uuid) for card in cards}
                # The room that a newcomer has taken shows only once it allocates. Without a pause, every
                # waiting run would rush into that same room.
                now = time.monotonic()
                due = now + SETTLE_SECONDS if waiting else now
                settles = {(u, pid): settles.get((u, pid), due) for u in claimed_by for pid in claimed_by[u]}
                settled = [c for c in cards if all(settles[c.uuid, pid] <= now for pid in claimed_by[c.uuid])]
                card = least_loaded(settled, {u: len(pids) for u, pids in claimed_by.items()}, min_free_gb)
                if card is not None:
                    claims.add(card.uuid)
                    if local_rank is not None:
                        claims.add(f"{_job()}/{card.uuid}")
                    break
            if not waiting:
                wanted = f"with {min_free_gb:g} GiB free" if min_free_gb else "in exclusive mode to fall idle"
                if len(cards) < others:
                    wanted += f", like the one that the run began on ({model}; {KEY}device.gpus can name another)"
                logging.getLogger("runner").warning(
                    "Waiting for a GPU %s. `python %s gpus` shows who is using them.", wanted, PROGRAM
                )
                waiting = True
            time.sleep(POLL_SECONDS)
        shared = len(claimed_by[card.uuid])
        if peers and (dealt := peers.in_order(card, offered)).uuid != card.uuid:
            with claims.turn():
                claims.add(dealt.uuid)
                claims.drop(card.uuid)
            card, shared = dealt, len(claimed_by.get(dealt.uuid, ()))
        yield card, explain(card, shared, len(cards))


@contextlib.contextmanager
def reserve_gpu(gpus: Gpus = None, min_free_gb: float = 0) -> Iterator[Card]:
    """Claims the least-loaded visible card until the block or the process ends. Needs NVML, but not torch.

    `gpus` narrows the choice, by place among the visible cards or by UUID. With `min_free_gb` it waits until
    a card has that many GiB free. Raises `RunnerError` when there is no such card.
    """
    selection = parse_gpus(gpus)
    require_number("min_free_gb", min_free_gb, 0)

    def read_cards() -> list[Card]:
        try:
            cards = nvml.cards()
        except nvml.NvmlError as error:
            raise nvml.NvmlError(f"There is no GPU to reserve: {error}") from None
        if not cards:
            raise RunnerError(f"There is no GPU to reserve: {nvml.why_none()}")
        return narrow(cards, selection)

    with claim(read_cards, min_free_gb) as (card, _):
        yield card


def usable_gpu_count(gpus: Gpus = None) -> int:
    """How many cards `reserve_gpu(gpus)` chooses from; 0 without a driver. Never starts CUDA."""
    selection = parse_gpus(gpus)
    try:
        cards = nvml.cards()
    except nvml.NvmlError:
        return 0
    return sum(card.mode != "prohibited" for card in narrow(cards, selection)) if cards else 0
