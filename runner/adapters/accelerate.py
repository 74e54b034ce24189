"""Accelerate's `Accelerator`. The loops are the user's, and each one over a prepared training loader is the run's."""

import functools
import os
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs, DistributedType, PartialState

from runner.adapters.base import Attachment
from runner.adapters.journal import Journal
from runner.adapters.loaders import is_empty
from runner.adapters.prepared import InUsersLoop, Prepared, Skipping
from runner.directory.names import CHECKPOINTS
from runner.drivers.base import Driver
from runner.errors import MisuseError, RunnerError
from runner.loader.cursor import Loader
from runner.spelling import GROUP, KEY

OLDEST, NEWEST = (1, 12), (1, 16)
_KINDS = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_WARM_UP = 20
"""The backward passes that may come outside the run's loops."""


def take_place(attachment: Attachment, accelerator: Any, for_cpu: str) -> None:
    """Refuses what cannot be exact, and puts the `accelerator` on the run's card."""
    device, kind = attachment.driver.device, accelerator.distributed_type
    if kind not in _KINDS or getattr(accelerator, "parallelism_config", None) is not None:
        name = kind.value if kind not in _KINDS else "a parallelism_config"
        raise attachment.refuse(f"Accelerate with {name}", "Use one device, or DDP under torchrun")
    remedies = f"leave out {for_cpu}", f"For ranks on CPUs, give it {for_cpu}"
    attachment.check_place(accelerator.device.type, accelerator.num_processes, *remedies)
    if device.type == "cuda":
        accelerator.state.device = PartialState().device = device
        torch.cuda.set_device(device)
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP would be told that the card is the local rank's.
    if accelerator.num_processes > 2:
        accelerator.ddp_handler = accelerator.ddp_handler or DistributedDataParallelKwargs(find_unused_parameters=True)
        attachment.check_sums(accelerator.ddp_handler.to_dict())


class Adapter(Attachment):
    def __init__(self, driver: Driver, journal: Journal, accelerator: Any, package: str) -> None:
        super().__init__(driver, package, OLDEST, NEWEST)
        if accelerator._dataloaders or accelerator._models:
            raise MisuseError("run.attach came after accelerator.prepare. Call it right after making the Accelerator.")
        take_place(self, accelerator, "cpu=True")
        self._accelerator, self._journal, self._has_loader = accelerator, journal, False
        self._unsaved = Counter[int]()
        """The backward passes outside the run's loops, by the number of loops before them."""
        accelerator.backward = functools.partial(self._backward, accelerator.backward)
        accelerator.prepare_data_loader = functools.partial(self._loader, accelerator.prepare_data_loader)
        accelerator.prepare_model = functools.partial(self._model, accelerator.prepare_model)
        accelerator.prepare = functools.partial(self._prepare, accelerator.prepare)
        accelerator.log = functools.partial(self._log, accelerator.log)
        accelerator.skip_first_batches = functools.partial(self._skip, accelerator.skip_first_batches)
        accelerator.save_state = functools.partial(self._save, accelerator.save_state)
        accelerator.load_state = functools.partial(self._load, accelerator.load_state)
        if (folder := self._numbered_in()) and Path(folder).resolve() == (driver.setup.folder / CHECKPOINTS).resolve():
            raise MisuseError(
                f"With automatic_checkpoint_naming, Accelerate would delete in {folder}, which is the run's.\n"
                '  Give it project_dir=run.dir / "accelerate".'
            )
        journal.hide_ahead()  # A script that finds one of them would begin at a later epoch.

    def _prepare(self, prepare: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """`prepare` gives back as it is what it does not know, such as a loader of the run."""
        return prepare(*(self._loader(lambda x: x, e) if isinstance(e, Loader) else e for e in given), **options)

    def _loader(self, prepare: Callable[..., Any], given: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(given, Prepared) or is_empty(given):
            return given
        loops = self.driver.loops
        loops.settle()
        name = "data" if not loops.phases else f"later data{'+' * len(loops.open)}"
        made = InUsersLoop(self.driver, name, given, self._accelerator, lambda x: prepare(x, *arguments, **options))
        made.trains, self._has_loader = functools.partial(self._trains, not self._has_loader), True
        return made

    def _trains(self, is_first: bool) -> bool:
        """A pass that only scores is part of the code around it. It is exact either way, but is then not saved."""
        return torch.is_grad_enabled() and (is_first or any(each.training for each in self._accelerator._models))

    def _backward(self, backward: Callable[..., None], *arguments: Any, **options: Any) -> None:
        driver, loops = self.driver, self.driver.loops
        if not loops.open and driver.trains and driver.policy.keep_last:
            self._unsaved[loops.phases] += 1
            if self._unsaved[loops.phases] > _WARM_UP:
                raise MisuseError(
                    "The script trains outside any `for` over a prepared loader, where a stop cannot save.\n"
                    "  Write `for step in run.steps(n)`, and take each batch with train.next().\n"
                    + (
                        f"  The loops above are saved. After the edit, {KEY}code=current goes on from there."
                        if loops.phases
                        else f"  To train with no saves, add {GROUP}checkpoint=none."
                    )
                )
        backward(*arguments, **options)

    def _model(self, prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.note_wrapper(model := prepare(*arguments, **options))
        return model

    def _log(self, log: Callable[..., None], values: dict[str, Any], *arguments: Any, **options: Any) -> None:
        self.post(values)
        if not self.driver.repeating:
            log(values, *arguments, **options)

    def _skip(self, skip: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        return Skipping(dataloader, num_batches) if type(dataloader) is InUsersLoop else skip(dataloader, num_batches)

    # Accelerate's own checkpoints.

    def _numbered_in(self) -> str | None:
        settings = self._accelerator.project_configuration
        return os.path.join(settings.project_dir, "checkpoints") if settings.automatic_checkpoint_naming else None

    def _save(self, save: Callable[..., Any], output_dir: Any = None, *arguments: Any, **options: Any) -> Any:
        accelerator, path = self._accelerator, output_dir
        if folder := self._numbered_in():  # It refuses to write one of these twice.
            path = os.path.join(folder, f"checkpoint_{accelerator.save_iteration}")
            if self.driver.repeating:
                accelerator.project_configuration.iteration += 1
                return Path(path)
            if accelerator.is_main_process and self._journal.is_ahead(path):
                shutil.rmtree(path, ignore_errors=True)
            if self.driver.ranks.world_size > 1:
                accelerator.wait_for_everyone()
        if not (folder and os.path.exists(path)):
            self._journal.before_write(path)
        return save(output_dir, *arguments, **options)

    def _load(self, load: Callable[..., Any], input_dir: Any = None, *arguments: Any, **options: Any) -> Any:
        if input_dir is not None and self.driver.trains and self._journal.is_ahead(input_dir):
            raise RunnerError(
                f"The script goes on from {input_dir}, which it wrote before the stop, and so would skip what a\n"
                f"  resume has to pass. Look for checkpoints only below run.attach, and add {KEY}code=current."
            )
        return load(input_dir, *arguments, **options)
