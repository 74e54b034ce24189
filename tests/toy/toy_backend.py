"""Importing this makes `toy` torch's accelerator for the rest of the process, so only the tests' children do.

`torch.toy.figure(name)` reads `allocated`, `peak`, `waits` (blocking reads) or `uses_by_other_threads`.
"""

import os
import types

import torch

from runner.device import Auto

__all__ = ["Auto", "loaded"]

torch.ops.load_library(os.environ["TOY_LIBRARY"])
generator, figure, set_figure = torch.Generator(), torch.ops.toy.figure, torch.ops.toy.set_figure
torch.ops.toy.start(generator)
set_figure("devices", int(os.environ.get("TOY_DEVICES", 1)))
set_figure("lacks_float64", "TOY_LACKS_FLOAT64" in os.environ)

module = types.ModuleType("torch.toy")
vars(module).update(
    figure=figure,
    set_figure=set_figure,
    is_available=lambda: figure("devices") > 0,
    is_initialized=lambda: figure("pid") != 0,
    _is_in_bad_fork=lambda: figure("pid") not in (0, os.getpid()),
    device_count=lambda: figure("devices"),
    current_device=torch.accelerator.current_device_index,
    set_device=torch.accelerator.set_device_index,
    get_device_name=lambda device: f"Toy {os.environ.get('TOY_MODELS', 'AAAA')[getattr(device, 'index', device)]}",
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda state, device=None: generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch.utils.rename_privateuse1_backend("toy")
torch._register_device_module("toy", module)
torch.autograd.set_multithreading_enabled(False)  # The backward pass would count as another thread's use.


def loaded():
    """What torch calls for an installed backend."""
