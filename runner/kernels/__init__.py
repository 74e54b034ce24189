"""Deterministic stand-ins for the CUDA kernels that torch refuses to run in deterministic mode, or should.

Each is registered under torch's own operator, so models, autograd and the compiler reach it unchanged. They are plain
torch code, and keep no tensor between calls: a CUDA graph would outlive it, or find it in its own memory.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from runner.kernels import ctc, grids, pooling, resizing, sparse, sums

aten = torch.ops.aten
Ones = Callable[..., torch.Tensor]


class StandIn(NamedTuple):
    operator: Any
    function: Callable[..., Any]
    """Takes the operator's arguments. Gives `NotImplemented` for those that torch's kernel is deterministic for."""
    example: Callable[[Ones], tuple[Any, ...]] | None
    """Arguments that make torch's kernel raise if it is not deterministic. None for one that fails to say so."""
    layouts: tuple[str, ...] = ("",)
    """How its dispatch keys begin."""


def _laid_out(operator: Any, function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Compiled code checks that a result has the strides of the operator's meta kernel, which differ by release."""

    def laid_out(*arguments: Any) -> torch.Tensor:
        result = function(*arguments)
        if all(each.is_contiguous() for each in arguments if isinstance(each, torch.Tensor)):
            return result.contiguous()
        planned = operator(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments))
        if result.stride() == planned.stride():
            return result
        return result.new_empty_strided(planned.shape, planned.stride()).copy_(result)

    return laid_out


def _resize(operator: Any, forward: Any, axes: int) -> StandIn:
    function = _laid_out(operator, functools.partial(resizing.backward, forward))
    return StandIn(operator, function, lambda ones: (ones(1, 1, *[3] * axes), [3] * axes, [1, 1, *[2] * axes], False))


def _average(operator: Any, axes: int) -> StandIn:
    function = _laid_out(operator, functools.partial(pooling.average_backward, axes))
    return StandIn(operator, function, lambda ones: (ones(1, 1, *[2] * axes), ones(1, 1, *[3] * axes)))


def _maximum(operator: Any, axes: int) -> StandIn:
    def example(ones: Ones) -> tuple[Any, ...]:
        return ones(1, 1, 2, 2), ones(1, 1, 3, 3), ones(1, 1, 2, 2, dtype=torch.long)

    function = _laid_out(operator, functools.partial(pooling.max_backward, axes))
    return StandIn(operator, function, example if axes == 2 else None)


def _reflection(operator: Any, axes: int) -> StandIn:
    def example(ones: Ones) -> tuple[Any, ...]:
        return ones(1, 1, *[4] * axes), ones(1, 1, *[2] * axes), [1, 1] * axes

    return StandIn(operator, resizing.reflection_backward, example)


def _grid(operator: Any, axes: int) -> StandIn:
    def example(ones: Ones) -> tuple[Any, ...]:
        return ones(1, 1, *[1] * axes), ones(1, 1, *[2] * axes), ones(1, *[1] * axes, axes), 0, 0, False, [True, True]

    return StandIn(operator, grids.backward, example)


STAND_INS = [
    _resize(aten.upsample_linear1d_backward, aten.upsample_bilinear2d, 1),
    _resize(aten.upsample_bilinear2d_backward, aten.upsample_bilinear2d, 2),
    _resize(aten.upsample_trilinear3d_backward, aten.upsample_bilinear2d, 3),
    _resize(aten.upsample_bicubic2d_backward, aten.upsample_bicubic2d, 2),
    _resize(aten._upsample_bilinear2d_aa_backward, aten._upsample_bilinear2d_aa, 2),
    _resize(aten._upsample_bicubic2d_aa_backward, aten._upsample_bicubic2d_aa, 2),
    _average(aten._adaptive_avg_pool2d_backward, 2),
    _average(aten._adaptive_avg_pool3d_backward, 3),
    _maximum(aten.adaptive_max_pool2d_backward, 2),
    _maximum(aten.adaptive_max_pool3d_backward, 3),
    _reflection(aten.reflection_pad1d_backward, 1),
    _reflection(aten.reflection_pad2d_backward, 2),
    _reflection(aten.reflection_pad3d_backward, 3),
    _grid(aten.grid_sampler_2d_backward, 2),
    _grid(aten.grid_sampler_3d_backward, 3),
    StandIn(aten.cudnn_grid_sampler_backward, grids.cudnn_backward, None),
    StandIn(
        aten._ctc_loss_backward,
        ctc.backward,
        lambda ones: (ones(1), ones(1, 1, 2), ones(1, 1, dtype=torch.long), [1], [1], ones(1), ones(1, 1, 3), 0),
    ),
    StandIn(
        aten.nll_loss2d_forward,
        sums.nll_loss2d,
        lambda ones: (ones(1, 2, 1, 1), ones(1, 1, 1, dtype=torch.long), None, 1, -100),
    ),
    StandIn(aten.histc, sums.histc, lambda ones: (ones(1), 2, 0, 2)),
    StandIn(aten.bincount, sums.bincount, lambda ones: (ones(1, dtype=torch.long), ones(1))),
    StandIn(aten.cumprod, functools.partial(sums.scan, aten.cumprod), None),
    StandIn(aten._logcumsumexp, functools.partial(sums.scan, aten._logcumsumexp), None),
    StandIn(aten.mm, sparse.mm, None, ("Sparse", "SparseCsr")),
    StandIn(aten.mv, sparse.mv, None, ("Sparse", "SparseCsr")),
    StandIn(aten.addmm, sparse.addmm, None, ("Sparse", "SparseCsr")),
]
_registered: list[torch.library.Library] = []


def stand_in_on(device: torch.device) -> None:
    """In deterministic mode, registers those that this torch needs, for the rest of the process."""
    if device.type == "cuda" and torch.are_deterministic_algorithms_enabled() and not _registered:
        _registered.append(register(needed_on(device), "CUDA"))
        let_the_compiler_trace_histc()
        keep_scans_from_the_compiler()


def let_the_compiler_trace_histc() -> None:
    """Its meta kernel raises for torch's CUDA kernel, which does not run."""
    from torch import _prims_common as common

    alert = common.alert_not_deterministic
    common.alert_not_deterministic = lambda caller: None if caller.startswith("_histc_cuda") else alert(caller)


def keep_scans_from_the_compiler() -> None:
    """The compiler's kernels split a long row among blocks that add up as they finish."""
    from torch._inductor import lowering  # Now, since `torch.compiler.reset` would drop a callback that waited.

    lowering.lowerings[aten.cumprod.default] = lowering.fallback_cumprod
    lowering.lowerings[aten.logcumsumexp.default] = lowering.fallback_logcumsumexp
    if torch.__version__ < "2.14":
        lowering.lowerings[aten.cumsum.default] = lowering.fallback_cumsum


def needed_on(device: torch.device) -> list[StandIn]:
    """Asks each of torch's kernels, since every release makes more of them deterministic."""

    def is_needed(stand_in: StandIn) -> bool:
        if stand_in.example is None:
            return True
        try:
            stand_in.operator(*stand_in.example(functools.partial(torch.ones, device=device, dtype=torch.float32)))
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError:
            return True
        return False

    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return list(filter(is_needed, STAND_INS))
    finally:
        torch.set_deterministic_debug_mode(mode)


def register(stand_ins: Iterable[StandIn], key: str) -> torch.library.Library:
    """They stand for as long as the result is kept, and act only in deterministic mode."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        for operator, function, _, layouts in stand_ins:
            for own in (layout + key for layout in layouts):
                if torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.default.name(), own):
                    kernel = _kernel(function, torch.library.get_kernel(operator.default, own), key.lower())
                    library.impl(operator.default, kernel, own, with_keyset=True)
    return library


def _kernel(function: Callable[..., Any], native: Any, device_type: str) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if torch.are_deterministic_algorithms_enabled() and arguments[0].numel():
            with torch.autocast(device_type, enabled=False):
                if (result := function(*arguments, **keywords)) is not NotImplemented:
                    return result
        return native.call_boxed(keys, *arguments, **keywords)

    return kernel
