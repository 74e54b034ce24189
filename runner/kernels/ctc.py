"""The backward of the CTC loss."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    losses: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """The backward variables are the forward ones of the reversed problem, which torch computes deterministically."""
    (steps, batch, classes), states, device = log_probs.shape, log_alpha.shape[2], log_probs.device
    starts = [0, *itertools.accumulate(target_lengths)][:-1]
    numbers = torch.tensor([input_lengths, target_lengths, starts], device="cpu").to(device, non_blocking=True)
    frames, letters, start = numbers[:, :, None]
    time, state = torch.arange(steps, device=device), torch.arange(states, device=device)
    time_back, state_back = (frames - 1 - time), (2 * letters - state)
    in_time, in_states = time_back >= 0, state_back >= 0
    time_back, state_back = time_back.clamp(min=0), state_back.clamp(min=0)

    labels = torch.full((batch, states), blank, device=device)
    if longest := states // 2:
        targets = targets.to(device)
        is_flat = targets.ndim == 1
        rows = targets[(start + state[:longest]).clamp(max=len(targets) - 1)] if is_flat else targets[:, :longest]
        labels[:, 1::2] = torch.where(in_states[:, 1::2], rows, blank)
    probs_back = log_probs.gather(0, time_back.T[:, :, None].expand_as(log_probs))
    labels_back = labels.gather(1, state_back)[:, 1::2].contiguous()
    back = torch.ops.aten._ctc_loss(probs_back, labels_back, input_lengths, target_lengths, blank)[1]
    log_beta = back[torch.arange(batch, device=device)[:, None, None], time_back[:, :, None], state_back[:, None, :]]

    by_batch = log_probs.transpose(0, 1)
    emitted = by_batch.gather(2, labels[:, None, :].expand_as(log_alpha))
    visits = (log_alpha + log_beta).add_(losses[:, None, None]).sub_(emitted).exp_()
    visits = torch.where(in_time[:, :, None] & in_states[:, None, :] & (emitted > -torch.inf), visits, 0)
    is_class = (labels[:, :, None] == torch.arange(classes, device=device)).to(visits.dtype)
    result = torch.baddbmm(by_batch.exp(), visits, is_class, alpha=-1).mul_(grad[:, None, None])
    counts = in_time & (losses[:, None] != torch.inf) if zero_infinity else in_time
    return torch.where(counts[:, :, None], result, 0).transpose(0, 1).contiguous()
