"""From each microbatch's gradients to their mean, the same on every rank."""

import contextlib
import functools
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner.errors import MisuseError
from runner.microbatches.buckets import Bucket, Gradients, make_buckets
from runner.microbatches.tree import Fold, Node
from runner.process.ranks import Ranks


def _add(left: Gradients, right: Gradients) -> Gradients:
    if both := [number for number in right if number in left]:
        torch._foreach_add_([left[number] for number in both], [right[number] for number in both])
    return right | left


@torch.no_grad()
def _copied(gradients: Gradients) -> Gradients:
    """For those that must outlast a backward pass: one in a CUDA graph writes to the same memory each time."""
    for number, gradient in gradients.items():
        gradients[number] = gradient.clone()
    return gradients


@dataclass
class ExchangePlan:
    """What the steps so far have shown of one loop over a loader's microbatches."""

    numbers: frozenset[int] = frozenset()
    """The parameters that have had a gradient on any rank."""
    buckets: list[Bucket] = field(default_factory=list)
    expected: bool = False
    """Whether any rank had a gradient the last time. Then all ranks send the buckets without asking each other."""
    writes: Counter[int] = field(default_factory=Counter)
    """How often this rank's last microbatch wrote to each gradient."""


class Summation:
    """One loop over a batch.

    A bucket is sent during the last backward pass, once its gradients have been written as often as in the step
    before. Should that guess prove wrong on any rank, all of them send again.
    """

    def __init__(
        self, parameters: list[Tensor], sizes: list[int], plan: ExchangePlan, ranks: Ranks, group: Any
    ) -> None:
        self._parameters, self._sizes, self._plan, self._ranks, self._group = parameters, sizes, plan, ranks, group
        self._fold = Fold[Gradients](len(sizes), _add)
        self.scale = max(sizes) / sum(sizes)
        self._homes = self._take()
        """The tensors that `.grad` was. The sums go back there, as torch's would, for code that holds on to them."""
        self._earlier = _copied(dict(self._homes))
        self._may_train = torch.is_grad_enabled()
        self._sent: list[dict[int, tuple[Tensor, int]]] = []
        """For each bucket that has gone, the gradients that it was made of, with their versions."""
        self._hooks = contextlib.ExitStack()
        self._writes = Counter[int]()
        self._sending = threading.Lock()
        """A backward pass has a thread for each device."""

    def _take(self) -> Gradients:
        found = {number: p.grad for number, p in enumerate(self._parameters) if p.grad is not None}
        for number, gradient in found.items():
            if gradient.layout != torch.strided:
                raise MisuseError("Microbatches cannot sum a sparse gradient. Make the embedding with sparse=False.")
            self._parameters[number].grad = None
        return found

    def _weighted(self, number: int, gradients: Gradients) -> Gradients:
        weight = self._sizes[number] / max(self._sizes)
        return gradients if weight == 1 else {key: gradient * weight for key, gradient in gradients.items()}

    def add(self, number: int) -> None:
        """After a microbatch other than this rank's last."""
        with torch.no_grad():
            taken = self._take()
            self._fold.push((number, number + 1), self._weighted(number, taken))
            kept = self._fold.sums[-1][1]
            kept |= _copied({key: gradient for key, gradient in kept.items() if gradient is taken.get(key)})

    def begin_last(self, held: range, number: int | None) -> None:
        """`number` is this rank's last microbatch that has samples."""
        self._last, after = number, range(held.start if number is None else number + 1, held.stop)
        self._empties: list[tuple[Node, Gradients]] = [((each, each + 1), {}) for each in after]
        plan = self._plan
        if plan.expected and len(plan.buckets) > 1 and torch.is_grad_enabled() and number is not None:
            self._awaited = [sum(plan.writes[each] for each in bucket.numbers) for bucket in plan.buckets]
            for index, bucket in enumerate(plan.buckets):
                for each in (each for each in bucket.numbers if self._parameters[each].requires_grad):
                    hook = functools.partial(self._written, index, each)
                    self._hooks.callback(self._parameters[each].register_post_accumulate_grad_hook(hook).remove)

    def _written(self, index: int, number: int, parameter: Tensor) -> None:
        with self._sending:
            self._writes[number] += 1
            self._awaited[index] -= 1
            while self._plan.writes and len(self._sent) < len(self._awaited) and self._awaited[len(self._sent)] <= 0:
                numbers = self._plan.buckets[len(self._sent)].numbers
                self._send({each: grad for each in numbers if (grad := self._parameters[each].grad) is not None})

    def _sums(self, last: Gradients) -> list[tuple[Node, Gradients]]:
        own = [] if self._last is None else [((self._last, self._last + 1), self._weighted(self._last, last))]
        return self._fold.sums + own + self._empties

    @torch.no_grad()
    def _send(self, last: Gradients) -> None:
        """The next bucket. Every rank makes the same calls in the same order, whenever it comes to them."""
        buckets, index = self._plan.buckets, len(self._sent)
        own = {number: last[number] for number in buckets[index].numbers if number in last}
        buckets[index].send(self._sums(own), len(self._sizes), self._group)
        self._sent.append({number: (gradient, gradient._version) for number, gradient in own.items()})
        if index:
            buckets[index - 1].finish(self.scale, self._group)

    def _exchange(self, last: Gradients) -> Gradients:
        buckets = self._plan.buckets
        while len(self._sent) < len(buckets):
            self._send(last)
        if buckets:
            buckets[-1].finish(self.scale, self._group)
        return {number: gradient for bucket in buckets for number, gradient in bucket.result()}

    def _is_stale(self, last: Gradients) -> bool:
        for bucket, sent in zip(self._plan.buckets, self._sent, strict=False):
            for number in bucket.numbers:
                was, version = sent.get(number, (None, 0))
                if last.get(number) is not was or (was is not None and was._version != version):
                    return True
        return False

    def abandon(self) -> None:
        self._hooks.close()

    @torch.no_grad()
    def finish(self) -> None:
        self._hooks.close()
        last = self._take()
        if self._ranks.world_size > 1:
            means = self._across_ranks(last)
        else:
            fold = Fold[Gradients](len(self._sizes), _add)
            for node, gradients in self._sums(last):
                fold.push(node, gradients)
            # As the buckets do it. `_foreach_mul_` on a CPU would round the scale to the gradients' type first.
            means = {number: gradient.mul_(self.scale) for number, gradient in fold.sums[0][1].items()}
        if self._may_train and not means:
            self._refuse_direct_writes()
        for number, gradient in _add(self._earlier, means).items():
            home = self._homes.get(number)
            self._parameters[number].grad = gradient if home is None else home.copy_(gradient)

    def _refuse_direct_writes(self) -> None:
        for number, home in self._homes.items():
            if not torch.allclose(home, self._earlier[number], 0, 0, equal_nan=True):
                raise MisuseError(
                    "A gradient changed in the loop over microbatches with no call of backward, as when a CUDA graph\n"
                    "  replays one, so it cannot be summed. Call backward() in each microbatch. For graphs, use\n"
                    "  torch.compile or torch.cuda.make_graphed_callables."
                )

    def _across_ranks(self, last: Gradients) -> Gradients:
        plan, own = self._plan, {number for _, gradients in self._fold.sums for number in gradients} | last.keys()
        flags = bytearray(len(self._parameters) + 1)
        for number in own:
            flags[number] = 1
        flags[-1] = self._is_stale(last) or bool(own and not plan.expected)
        asked = self._ranks.begin_any(flags)
        means = self._exchange(last) if plan.expected else {}
        *present, stale = asked()
        numbers = {number for number, flag in enumerate(present) if flag}
        plan.writes, plan.expected = self._writes, bool(numbers)
        if not numbers <= plan.numbers:
            plan.numbers, stale = plan.numbers | numbers, True
            plan.buckets = make_buckets({n: self._parameters[n] for n in sorted(plan.numbers)}, self._ranks.world_size)
        if stale:
            self._sent = []
            means = self._exchange(last)
        return {number: means[number] for number in numbers}
