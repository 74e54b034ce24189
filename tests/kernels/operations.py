"""An experiment that does each operation several times, at sizes where many threads add to one place."""

# ruff: noqa: B023
import torch
from torch import nn
from torch.nn import functional as f


def cases():
    """Each is used before the next is made."""

    def normal(*shape):
        return torch.randn(shape).requires_grad_()

    few, rows = torch.randint(7, (40_000,)), normal(40_000, 16)
    wide, table = few[:, None].expand(-1, 16), normal(7, 16)
    for axes, side in ((1, 2999), (2, 59), (3, 27)):
        x = normal(8, 6, *[side] * axes)
        for name in ("adaptive_avg_pool", "adaptive_max_pool"):
            yield f"{name}{axes}d", lambda x: getattr(f, f"{name}{axes}d")(x[..., :15], 11), x
        for name in ("avg_pool", "max_pool"):
            yield f"{name}{axes}d", lambda x: getattr(f, f"{name}{axes}d")(x, 5, 1, 2), x
        for mode in ("reflect", "replicate", "circular"):
            yield f"{mode} pad {axes}d", lambda x: f.pad(x, (9, 9) * (x.dim() - 2), mode), x
        for mode in (
            "nearest",
            "nearest-exact",
            "area",
            *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1],
        ):
            yield f"{mode} {axes}d", lambda x: f.interpolate(x, scale_factor=2.3, mode=mode), x
        for name in ("Conv", "ConvTranspose"):
            for groups in (1, 6):
                yield f"{name}{axes}d in {groups}", getattr(nn, f"{name}{axes}d")(6, 6, 3, groups=groups), x
        for name in ("BatchNorm", "InstanceNorm"):
            yield f"{name}{axes}d", getattr(nn, f"{name}{axes}d")(6, affine=True), x
        if axes > 1:
            grid, pool = torch.randn(8, *[side] * axes, axes) / 9, getattr(f, f"fractional_max_pool{axes}d")
            yield f"grid_sample {axes}d", lambda x: f.grid_sample(x, grid, align_corners=False), x
            yield f"fractional_max_pool{axes}d", lambda x: pool(x, 4, side - 5), x
    x = normal(8, 6, 59, 59)
    for mode in ("bilinear", "bicubic"):
        yield f"antialiased {mode}", lambda x: f.interpolate(x, 17, mode=mode, antialias=True), x
    yield "unfold and fold", lambda x: f.fold(f.unfold(x, 5), 59, 5) + x.unfold(3, 9, 1).sum(), x
    yield "GroupNorm", nn.GroupNorm(2, 6), x
    yield "PReLU", nn.PReLU(6), x
    yield "cross_entropy of maps", lambda x: f.cross_entropy(x, few[: 8 * 59 * 59].view(8, 59, 59) % 6), x
    for name in ("LayerNorm", "RMSNorm"):
        yield name, getattr(nn, name)(16), rows
    for name in ("LSTM", "GRU"):
        yield name, getattr(nn, name)(16, 32, 2, dropout=0.0), normal(40, 64, 16)
    for mode in ("sum", "mean", "max"):
        yield f"embedding_bag {mode}", lambda t: f.embedding_bag(few.view(-1, 4), t, mode=mode), table
    for mode in ("sum", "prod", "mean", "amax"):
        yield f"scatter_reduce {mode}", lambda x: table.scatter_reduce(0, wide, 1 + x / 99, mode), rows
    yield "embedding", lambda t: f.embedding(few, t), table
    yield "index", lambda t: t[few], table
    yield "index_select", lambda t: t.index_select(0, few), table
    yield "gather", lambda t: t.gather(0, wide), table
    yield "take", lambda t: t.take(few), table
    yield "repeat_interleave", lambda t: t.repeat_interleave(few[:7] * 999, 0), table
    yield "index_add", lambda x: table.index_add(0, few, x), rows
    yield "index_reduce", lambda x: table.index_reduce(0, few, x, "mean"), rows
    yield "index_put", lambda x: table.index_put((few,), x), rows
    yield "index_copy", lambda x: table.index_copy(0, few, x), rows
    yield "scatter", lambda x: table.scatter(0, wide, x), rows
    yield "scatter_add", lambda x: table.scatter_add(0, wide, x), rows
    for name in ("cumsum", "logcumsumexp", "cummax", "cumprod", "sort"):
        yield name, lambda x: getattr(1 + x.flatten() / 999, name)(0), rows
    yield "topk of ties", lambda x: (x + (x.round() - x).detach()).topk(9999, 0), rows
    yield "cdist", lambda x: torch.cdist(x[:999], x[999:1999], 1), rows
    yield "cross_entropy", lambda x: f.cross_entropy(x, few, label_smoothing=0.1), rows
    yield "multi_margin_loss", lambda x: f.multi_margin_loss(x, few), rows
    yield "multinomial", lambda x: x.T[0].softmax(0).multinomial(99_999, True) + x.sum(), rows
    edges = torch.stack([few, torch.arange(len(few))])
    sparse = torch.sparse_coo_tensor(edges, torch.randn(len(few)), check_invariants=True).coalesce()
    yield "sparse COO product", lambda x: sparse @ x, rows
    yield "sparse CSR product", lambda x: sparse.to_sparse_csr() @ x, rows
    yield "torch.sparse.mm", lambda x: torch.sparse.mm(sparse, x) + (x.T @ sparse.t()).T, rows
    yield "sparse COO and a vector", lambda x: sparse @ x[:, 0], rows
    yield "sparse CSR and a vector", lambda x: sparse.to_sparse_csr() @ x[:, 0], rows
    for dtype in (torch.float32, torch.bfloat16):
        for keys in ({"is_causal": True}, {"dropout_p": 0.1}, {"attn_mask": torch.randn(2048, 2048) > -1}):
            x = normal(3, 2, 4, 2048, 64)
            yield f"attention {dtype} {list(keys)}", lambda x: f.scaled_dot_product_attention(*x.to(dtype), **keys), x


def outcome(function, x):
    torch.manual_seed(0)
    result = function(x)
    result = result[0] if isinstance(result, tuple) else result
    inputs = [x, *(function.parameters() if isinstance(function, nn.Module) else ())]
    return [result, *torch.autograd.grad(result, inputs, torch.randn_like(result))]


def main(run):
    torch.set_default_device(run.device)
    found = {"differ": [], "raise": [], "fail": []}
    for name, function, x in cases():
        try:
            first = outcome(function, x)
            if not all(all(map(torch.equal, first, outcome(function, x))) for _ in range(run.cfg.times)):
                found["differ"].append(name)
        except RuntimeError as error:
            is_refused = "does not have a deterministic implementation" in str(error)
            found["raise" if is_refused else "fail"].append(name if is_refused else f"{name}: {error}")
    return found
