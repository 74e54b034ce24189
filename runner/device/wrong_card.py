"""Notices a script that computes on another card than the one that was claimed for it."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from runner.spelling import KEY

if TYPE_CHECKING:
    import torch

_EVERY_SECONDS = 5


def _check_cards(device: "torch.device") -> bool:
    """Whether the script has allocated on any card yet. Warns if it has left out its own."""
    import torch

    used = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    if used and device.index not in used:
        logging.getLogger("runner").warning(
            "The script computes on cuda:%d, and %s is claimed for it, so it may share a card with other runs.\n"
            '  Let it use "cuda" with no number, or torch.cuda.current_device(), '
            f"or claim its card: {KEY}device.gpus=%d",
            *(used[0], device, used[0]),
        )
    return bool(used)


@contextlib.contextmanager
def watching_other_cards(device: "torch.device") -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while not _check_cards(device) and not ended.is_set():
            ended.wait(_EVERY_SECONDS)

    thread = threading.Thread(target=watch, daemon=True, name="runner-cards")
    if device.type == "cuda":
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()
