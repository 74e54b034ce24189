"""The deterministic stand-ins against torch's own kernels: on the CPU, and on a card where there is one."""

import contextlib
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner import kernels

CARD = pytest.param("cuda", marks=pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA card"))
pytestmark = pytest.mark.parametrize("device", ["cpu", CARD])
examples = settings(max_examples=60, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES, WIDE = st.sampled_from([torch.float32, *TOLERANCE]), st.sampled_from([torch.float32, torch.float64])
aten = torch.ops.aten


@contextlib.contextmanager
def mode(name):
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(name)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextlib.contextmanager
def standing_in(device):
    """Gives the list of the operators whose stand-in has answered."""
    answered = []

    def noting(stand_in):
        def function(*arguments, **keywords):
            if (result := stand_in.function(*arguments, **keywords)) is not NotImplemented:
                answered.append(stand_in.operator)
            return result

        return stand_in._replace(function=function)

    library = kernels.register(map(noting, kernels.STAND_INS), device.upper())
    try:
        with mode("error"):
            yield answered
    finally:
        library._destroy()


class AsTheCompilerExpects(TorchDispatchMode):
    """Compiled code checks each result's strides against those of the operator's meta kernel."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        with_meta = {each.operator for each in kernels.STAND_INS} - {aten._ctc_loss_backward}
        if operator.overloadpacket in with_meta - {aten.cudnn_grid_sampler_backward}:
            planned = operator(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments))
            for ours, theirs in zip(tree_leaves(result), tree_leaves(planned), strict=True):
                if ours is not None:
                    torch._C._dynamo.guards.assert_size_stride(ours, tuple(theirs.shape), theirs.stride())
        return result


def random(device, dtype, *shape, last=False, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + math.prod(shape))).to(device, dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values


def agree(device, function, *inputs, last=False):
    """Values and gradients. For 16 bits the reference computes in 32, since torch's own sums are the rougher ones."""

    def outcome(inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        result = function(*inputs)
        grad = random(device, dtype, *result.shape, last=last and result.ndim > 2, seed=1).to(result.dtype)
        return result, *torch.autograd.grad(result, inputs, grad)

    dtype = inputs[0].dtype
    with mode("default"):
        expected = outcome([each.to(torch.promote_types(dtype, torch.float32)) for each in inputs])
    with standing_in(device) as answered:
        found, again = outcome(inputs), outcome(inputs)
        with AsTheCompilerExpects():
            outcome(inputs)
    assert answered
    for ours, second, theirs in zip(found, again, expected, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours, second, rtol=0, atol=0, equal_nan=True)
        bound = TOLERANCE[dtype] * max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=0, atol=bound, equal_nan=True)


def lengths(axes, longest=12):
    return st.lists(st.integers(1, longest), min_size=axes, max_size=axes)


RESIZES = {
    "linear": (aten.upsample_linear1d, 1),
    "bilinear": (aten.upsample_bilinear2d, 2),
    "trilinear": (aten.upsample_trilinear3d, 3),
    "bicubic": (aten.upsample_bicubic2d, 2),
    "antialiased bilinear": (aten._upsample_bilinear2d_aa, 2),
    "antialiased bicubic": (aten._upsample_bicubic2d_aa, 2),
}


@pytest.mark.parametrize("name", RESIZES)
@examples
@given(data=st.data(), corners=st.booleans(), last=st.booleans())
def test_resizing(device, name, data, corners, last):
    resize, axes = RESIZES[name]
    dtype = data.draw(WIDE if "antialiased" in name and device == "cpu" else DTYPES)
    sizes, output, scales = data.draw(lengths(axes)), data.draw(lengths(axes, 20)), None
    if data.draw(st.booleans()):
        factors = data.draw(st.lists(st.sampled_from([0.5, 0.7, 1.0, 1.6, 2.0, 3.3]), min_size=axes, max_size=axes))
        sizes, output, scales = [size + 1 for size in sizes], None, factors
    x = random(device, dtype, 2, 3, *sizes, last=last)
    agree(device, lambda x: resize(x, output, corners, scales), x, last=last)


@pytest.mark.parametrize("name", RESIZES)
@pytest.mark.parametrize(("size", "length"), [(1500, 4100), (3000, 77), (1100, 1100), (900, 5000)])
def test_resizing_a_long_axis(device, name, size, length):
    resize, axes = RESIZES[name]
    x = random(device, torch.float64, 2, 2, *[3] * (axes - 1), size)
    agree(device, lambda x: resize(x, [*[4] * (axes - 1), length], False, None), x)


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "antialiased bilinear"])
@pytest.mark.parametrize("scales", [[1.1, 2.0], [1.1, 1.1]])
def test_a_scale_that_keeps_the_length_has_the_gradient_of_what_torch_computes(device, name, scales):
    x = random(device, torch.float64, 1, 1, 5, 4).requires_grad_()
    with standing_in(device):
        assert torch.autograd.gradcheck(lambda x: RESIZES[name][0](x, None, False, scales), x)


@pytest.mark.parametrize("kind", ["avg", "max"])
@examples
@given(data=st.data(), axes=st.integers(1, 3), batch=st.booleans(), last=st.booleans(), dtype=DTYPES)
def test_adaptive_pooling(device, kind, data, axes, batch, last, dtype):
    pool, output = getattr(functional, f"adaptive_{kind}_pool{axes}d"), data.draw(lengths(axes, 9))
    output[0] += 1  # For one output, torch takes the mean.
    x = random(device, dtype, *[2] * batch, 3, *data.draw(lengths(axes, 16)), last=last and batch)
    agree(device, lambda x: pool(x, output), x, last=last and batch)


@pytest.mark.parametrize(("size", "length"), [(100_000, 3), (2000, 1300), (1100, 2500)])
def test_pooling_a_long_axis(device, size, length):
    agree(device, lambda x: functional.adaptive_avg_pool1d(x, length), random(device, torch.float32, 2, 3, size))


@examples
@given(data=st.data(), axes=st.integers(1, 3), batch=st.booleans(), dtype=DTYPES)
def test_reflection(device, data, axes, batch, dtype):
    sizes = data.draw(lengths(axes, 7))
    padding = [data.draw(st.integers(-((size - 1) // 2), size - 1)) for size in reversed(sizes) for _ in range(2)]
    x = random(device, dtype, *[2] * batch, 3, *sizes)
    agree(device, lambda x: getattr(aten, f"reflection_pad{axes}d")(x, padding), x)


@pytest.mark.parametrize(
    ("axes", "how"), [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]
)
@examples
@given(data=st.data(), padding=st.sampled_from(["zeros", "border", "reflection"]), corners=st.booleans(), dtype=WIDE)
def test_grid_sample(device, axes, how, data, padding, corners, dtype):
    x = random(device, dtype, 2, 3, *data.draw(lengths(axes, 7)), last=data.draw(st.booleans()))
    grid = random(device, dtype, 2, *data.draw(lengths(axes, 6)), axes) * data.draw(st.sampled_from([0.5, 2]))
    agree(device, lambda x, grid: functional.grid_sample(x, grid, how, padding, corners), x, grid)
    agree(device, lambda grid: functional.grid_sample(x, grid, how, padding, corners), grid)


@pytest.mark.parametrize("shape", [(3, 5, 4), (1, 1, 9)])
def test_a_large_grid_is_taken_in_parts(device, monkeypatch, shape):
    monkeypatch.setattr(kernels.grids, "_AT_ONCE", 8)
    x, grid = random(device, torch.float32, shape[0], 2, 4, 4), random(device, torch.float32, *shape, 2)
    agree(device, lambda x, grid: functional.grid_sample(x, grid, align_corners=False), x, grid)
    agree(device, lambda grid: functional.grid_sample(x, grid, align_corners=False), grid)


def test_a_sample_outside_the_input_passes_on_no_gradient_not_even_an_infinite_one(device):
    x, grid = random(device, torch.float32, 1, 2, 4, 4).abs(), torch.tensor([[[[0.1, 0.2], [5, 5]]]], device=device)
    with standing_in(device):
        functional.grid_sample(x.requires_grad_(), grid, align_corners=False).sqrt().sum().backward()
    assert x.grad.isfinite().all() and x.grad.count_nonzero() == 8


@examples
@given(data=st.data(), dtype=WIDE, flat=st.booleans(), reduction=st.sampled_from(["none", "mean", "sum"]))
def test_ctc(device, data, dtype, flat, reduction):
    frames, letters = data.draw(lengths(3, 14)), [each - 1 for each in data.draw(lengths(3, 7))]
    blank, labels = data.draw(st.sampled_from([0, 4])), data.draw(lengths(18, 3))
    targets = torch.tensor(labels, device=device).view(3, 6)
    targets = torch.cat([row[:count] for row, count in zip(targets, letters, strict=True)]) if flat else targets

    def loss(x):
        return functional.ctc_loss(x.log_softmax(2), targets, frames, letters, blank, reduction, zero_infinity=True)

    agree(device, loss, random(device, dtype, 14, 3, 5))


def test_a_target_that_cannot_be_aligned_has_no_finite_gradient_as_in_torch(device):
    x, targets = random(device, torch.float32, 2, 2, 4).requires_grad_(), torch.ones(2, 3, device=device).long()
    with standing_in(device):
        functional.ctc_loss(x.log_softmax(2), targets, [2, 2], [3, 1]).backward()
    assert x.grad[:, 0].isnan().all() and x.grad[:, 1].isfinite().all()


@examples
@given(
    data=st.data(), dtype=DTYPES, weighted=st.booleans(), ignored=st.sampled_from([-100, 0, 255]), mean=st.booleans()
)
def test_cross_entropy_over_positions(device, data, dtype, weighted, ignored, mean):
    sizes = data.draw(st.integers(1, 3).flatmap(lambda axes: lengths(axes, 6)))
    target = (random(device, torch.float32, 2, *sizes) * 100).long() % 5
    target[target == 4] = ignored
    weight = random(device, dtype, 4).abs() if weighted else None

    def loss(x):
        weights = None if weight is None else weight.to(x.dtype)
        return functional.cross_entropy(x, target, weights, ignore_index=ignored, reduction="mean" if mean else "sum")

    agree(device, loss, random(device, dtype, 2, 4, *sizes))


@examples
@given(
    count=st.integers(1, 500),
    bins=st.integers(1, 40),
    span=st.sampled_from([(0, 0), (-1, 1), (0.1, 0.7), (3, 3), (-0.3, 2)]),
    digits=st.sampled_from([0, 1, 6]),
    dtype=WIDE,
)
def test_histc(device, count, bins, span, digits, dtype):
    x = random(device, dtype, count).round(decimals=digits)  # Rounded values lie on the edges.
    with mode("default"):
        expected = torch.histc(x, bins, *span)
    with standing_in(device) as answered:
        torch.testing.assert_close(torch.histc(x, bins, *span), expected, rtol=0, atol=0)
    assert answered


@examples
@given(count=st.integers(1, 500), bins=st.sampled_from([1, 7, 256, 40_000]), least=st.integers(0, 9), dtype=DTYPES)
def test_weighted_bincount(device, count, bins, least, dtype):
    x, weights = (random(device, torch.float32, count) * 1e5).long() % bins, random(device, dtype, count, seed=1)
    with mode("default"):
        expected = torch.bincount(x, weights, least)
    with standing_in(device) as answered:
        torch.testing.assert_close(torch.bincount(x, weights, least), expected, rtol=1e-5, atol=1e-5)
    assert answered


def test_outside_deterministic_mode_torch_keeps_its_own_kernels(device):
    with standing_in(device) as answered, mode("default"):
        assert torch.histc(torch.ones(3, device=device), 1).tolist() == [3]
    assert not answered


def test_only_a_kernel_that_refuses_is_replaced(device):
    needed = {each.operator for each in kernels.needed_on(torch.device(device)) if each.example}
    assert aten._ctc_loss_backward in needed if device == "cuda" else not needed


def test_a_backward_pass_under_autocast_keeps_its_precision(device):
    x = random(device, torch.float32, 2, 3, 9, 9).requires_grad_()
    with standing_in(device):
        (plain,) = torch.autograd.grad(functional.adaptive_avg_pool2d(x, 4).square().sum(), x)
        loss = functional.adaptive_avg_pool2d(x, 4).square().sum()
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(torch.autograd.grad(loss, x)[0], plain)


@pytest.mark.parametrize(("values", "counts"), [([2e7, 2e7], [0, 0, 2, 0]), ([-3e38, 0, 3e38], [1, 0, 1, 1])])
def test_histc_counts_values_whose_range_float32_cannot_hold(device, values, counts):
    with standing_in(device):
        assert torch.histc(torch.tensor(values, device=device), 4).tolist() == counts


@pytest.mark.parametrize("scan", [torch.cumprod, torch.logcumsumexp])
@pytest.mark.parametrize(("shape", "dim"), [((3000,), 0), ((1, 3000, 1), -2)])
def test_a_scan_of_one_long_row(device, scan, shape, dim):
    def results():
        x = (1 + random(device, torch.float64, *shape) / 99).requires_grad_()
        return [found := scan(x, dim), *torch.autograd.grad(found.square().sum(), x)]

    with mode("default"):
        expected = results()
    with standing_in(device) as answered:
        torch.testing.assert_close(results(), expected)
    assert answered


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize(
    "product",
    [
        lambda matrix, x: matrix @ x,
        lambda matrix, x: x.T @ matrix.t(),
        lambda matrix, x: matrix @ x[:, 0],
        lambda matrix, x: torch.addmm(x[:7], matrix, x, beta=0.5, alpha=3),
    ],
    ids=["left", "right", "vector", "addmm"],
)
def test_a_sparse_product(device, layout, product):
    matrix, x = random(device, torch.float64, 7, 9).relu(), random(device, torch.float64, 9, 4).requires_grad_()
    matrix[[0, 3, 6]] = 0

    def results(matrix):
        return [found := product(matrix, x), *torch.autograd.grad(found.square().sum(), x)]

    with standing_in(device) as answered:
        torch.testing.assert_close(results(matrix.to_sparse(layout=layout)), results(matrix))
    assert len(answered) == 2
