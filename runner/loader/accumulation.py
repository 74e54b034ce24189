"""Notices a pass that ends in the middle of one of Accelerate's updates.

Accelerate ends an accumulation at the last batch of its own loaders only, and `prepare` returns any other as it is.
"""

import sys

from runner.errors import RunnerError


def is_accumulating() -> bool:
    """Whether Accelerate holds gradients for a later step, and counts on a loader to end that."""
    module = sys.modules.get("accelerate.state")
    if module is None:
        return False
    state = module.GradientState()
    return bool(not state.sync_gradients and state.sync_with_dataloader and not state.in_dataloader)


def lost_update(name: str) -> RunnerError:
    return RunnerError(
        f"A pass of loader {name!r} ended while Accelerate was accumulating gradients, so its last update is lost.\n"
        "  Call run.attach(accelerator) before accelerator.prepare, and loop over the loader that it gives back."
    )
