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
        "  accelerator.prepare cannot wrap a run's loader. Replace `with accelerator.accumulate(model)` by\n"
        "    accelerator.sync_gradients = (i + 1) % accelerator.gradient_accumulation_steps == 0 or loader.pass_ended\n"
        "  Or let updates run on into the next pass, with Accelerator(gradient_accumulation_plugin=\n"
        "    accelerate.utils.GradientAccumulationPlugin(num_steps=N, sync_with_dataloader=False))"
    )
