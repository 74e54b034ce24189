"""What a person sees of a loop: its banner, its progress and its system figures."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.checkpoint.monitor import doubt_mode
from runner.diagnostics.model import describe_model
from runner.diagnostics.sampler import Sampler
from runner.directory.names import SYSTEM
from runner.logger import format_values
from runner.observers.progress import Progress
from runner.observers.view import View
from runner.outputs.means import combine

log = logging.getLogger("runner")


class Watch:
    def __init__(
        self,
        loop: View,
        folder: Path,
        sample_every: float | None,
        ranks: int,
        variables: dict[str, Any],
        report: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._sampler = None
        if sample_every is not None:
            self._banner()
            self._sampler = Sampler(folder / SYSTEM, self._counters, loop.device, sample_every)
            self._sampler.start()
        self._warn_of_untracked(variables)
        if ranks > 1:
            self._warn_of_unsynchronised(variables)
        if doubt := doubt_mode(loop.policy.monitor, loop.policy.mode):
            log.warning("%s", doubt)
        self._progress = Progress(str(loop.loops.unit), loop.loops.step, loop.loops.total or 0, self._look, report)

    def _banner(self) -> None:
        workers = self._loop.loaders.workers
        if workers:
            log.info("workers  %s", format_values(workers))
        for name, value in self._loop.state.registry.objects.items():
            if isinstance(value, nn.Module):
                log.info("%s", describe_model(name, value))

    def _warn_of_untracked(self, variables: dict[str, Any]) -> None:
        tracked = self._loop.state.registry.originals.values()
        if not tracked:
            log.warning("Nothing is tracked, so nothing is saved, and a stopped run starts from 0. See run.track.")
            return
        parts = [
            part for value in tracked if isinstance(value, LRScheduler) for part in getattr(value, "_schedulers", ())
        ]
        known = {id(value) for value in (*tracked, *parts)}
        for name, value in variables.items():
            if isinstance(value, Optimizer | LRScheduler | torch.GradScaler) and id(value) not in known:
                log.warning("%s is not tracked, so a resume would reset it. Add run.track(%s=%s).", name, name, name)

    def _warn_of_unsynchronised(self, variables: dict[str, Any]) -> None:
        tracked = self._loop.state.registry.originals
        models = (
            m for m in (*self._loop.state.parallel, *tracked.values(), *variables.values()) if isinstance(m, nn.Module)
        )
        wrappers = (
            m for model in models for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)
        )
        shared = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
        for (name, *_), value in tracked.items():
            groups = value.param_groups if isinstance(value, Optimizer) else ()
            if any(p.requires_grad and id(p) not in shared for group in groups for p in group["params"]):
                log.warning(
                    "%s has parameters outside run.parallel, so each rank trains its own copy on a part of the data.\n"
                    "  Unless you reduce the gradients yourself, train through forward = run.parallel(model).",
                    name,
                )

    def _counters(self) -> tuple[int, int, float]:
        usage = self._loop.loaders.usage
        return self._loop.loops.step, usage.samples, usage.waited

    def _look(self) -> tuple[int, str]:
        loop = self._loop
        shown = loop.state.history.latest | combine([(loop.state.means.state_dict(), {})])
        return loop.loops.step, format_values({key: value for key, value in shown.items() if isinstance(value, float)})

    def close(self) -> None:
        self._progress.close()
        if self._sampler is not None:
            self._sampler.stop()
