"""Lightning's `Trainer`, from either of its two packages. An iteration is one training batch."""

import csv
import functools
import importlib
import logging
import math
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from runner.adapters.base import Attachment, numbered
from runner.adapters.journal import Journal
from runner.adapters.loaders import TrainerLoader, is_empty
from runner.drivers.base import Driver
from runner.inputs import audit

log = logging.getLogger("runner")
OLDEST, NEWEST = (2, 5), (2, 6)


class _TrainingLoader(TrainerLoader):
    def __iter__(self) -> Iterator[Any]:
        if not str(sys._getframe(1).f_globals.get("__name__")).endswith(".combined_loader"):
            # A callback's look at the data must not move the training on.
            return iter(TrainerLoader(self._driver, "a look at train", self.original))
        self.begin_pass()
        return self

    def __next__(self) -> Any:
        return self.next_in_pass()


class Adapter(Attachment):
    def __init__(self, driver: Driver, journal: Journal, trainer: Any, package: str) -> None:
        super().__init__(driver, package, OLDEST, NEWEST)
        self._library = importlib.import_module("lightning.pytorch" if package == "lightning" else package)
        self._trainer, self._journal = trainer, journal
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            raise self.refuse("a val_check_interval that is a time", "Give it a number of batches")
        self._take_place()
        strategy, rows, checkpoints = trainer.strategy, trainer._logger_connector, trainer._checkpoint_connector
        trainer._signal_connector.register_signal_handlers = lambda: None
        trainer.fit_loop.run = self._fit
        strategy.process_dataloader = functools.partial(self._loader, strategy.process_dataloader)
        strategy.save_checkpoint = functools.partial(self._save, strategy.save_checkpoint)
        rows.log_metrics = functools.partial(self._log, rows.log_metrics)
        checkpoints._select_ckpt_path = functools.partial(self._checkpoint_to_load, checkpoints._select_ckpt_path)
        for logger in trainer.loggers:
            self._go_on_with(logger)
        if driver.resumed:
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")

    def _take_place(self) -> None:
        trainer, device, kinds = self._trainer, self.driver.device, self._library.strategies
        strategy, ranks = trainer.strategy, self.driver.ranks
        is_ddp = type(strategy) is kinds.DDPStrategy and strategy._start_method == "popen"
        if not is_ddp and type(strategy) is not kinds.SingleDeviceStrategy:
            name = getattr(strategy, "_start_method", "") if type(strategy) is kinds.DDPStrategy else ""
            raise self.refuse(
                f"Lightning's {f'ddp_{name}' if name else type(strategy).__name__}",
                'Use one device, or strategy="ddp" under torchrun',
            )
        is_alone_on_a_card = is_ddp and ranks.world_size == 1 and device.type == "cuda"
        if is_alone_on_a_card and (cards := trainer.world_size) == strategy.accelerator.auto_device_count() > 1:
            log.warning("Lightning would take all %d cards, and gets %s. For several, use torchrun.", cards, device)
            parts = strategy.accelerator, strategy.checkpoint_io, strategy.precision_plugin
            trainer._accelerator_connector.strategy = strategy = kinds.SingleDeviceStrategy(device, *parts)
            is_ddp = False
        processes = strategy.num_nodes * strategy.num_processes if is_ddp else 1
        self.check_place(
            strategy.root_device.type,
            processes,
            'give the Trainer accelerator="auto"',
            "Give the Trainer as many devices as each node has ranks",
        )
        if not is_ddp:
            strategy._root_device = device
            return
        strategy.parallel_devices[strategy.local_rank] = device
        strategy._ddp_kwargs.setdefault("find_unused_parameters", ranks.world_size > 2)
        self.check_sums(strategy._ddp_kwargs)
        ranks.make_default_group()

    # The loop. It is that of `fit_loop.run`, with the loop over an epoch's batches laid flat.

    def _fit(self) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        fit.setup_data()
        if fit.skip:
            return
        fit.reset()
        fit.on_run_start()
        self._make_validation_loaders(anew=False)
        self.note_wrapper(trainer.strategy.model)
        for each in trainer.checkpoint_callbacks:
            if hasattr(each, "file_exists") and "file_exists" not in vars(each):
                each.file_exists = functools.partial(self._exists, each.file_exists)
                each._should_skip_saving_checkpoint = functools.partial(
                    self._skips, each._should_skip_saving_checkpoint
                )
        place = SimpleNamespace(in_epoch=False)
        variables = {
            "model": trainer.lightning_module,
            **numbered("optimizer", trainer.optimizers),
            **numbered("scheduler", [each.scheduler for each in trainer.lr_scheduler_configs]),
            **{"trainer": trainer, "its place": place},
        }
        with self.loop(variables, self._total(), lambda: not fit.done, self._reset_clocks) as batches:
            for _ in batches:
                self._train_on_batch(place)
                if not place.in_epoch and fit._should_reload_train_dl:
                    self.driver.wants_save = True  # A resume does the next batch again, to have its loaders.
        if place.in_epoch and fit.epoch_loop.done and self.driver.trains:
            self._end_epoch(place)
        fit._restarting = False
        fit.on_run_end()

    def _train_on_batch(self, place: SimpleNamespace) -> None:
        trainer, fit, epoch = self._trainer, self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        if not place.in_epoch:
            reloads = fit._should_reload_train_dl
            fit.on_advance_start()
            epoch.reset()
            epoch.on_run_start(fit._data_fetcher)
            place.in_epoch = True
            if reloads:
                self._make_validation_loaders(anew=True)
            if self.longest_pass < fit.max_batches:
                fit.max_batches = fit._data_fetcher.length = self.longest_pass
                trainer.val_check_batch = min(trainer.val_check_batch, self.longest_pass)
        try:
            if not epoch.done:
                epoch.advance(fit._data_fetcher)
                epoch.on_advance_end(fit._data_fetcher)
        except StopIteration:
            self._end_epoch(place)
            return
        finally:
            epoch.on_iteration_done()
        # An epoch that `max_steps` cuts short is ended below the loop, so that a longer run can go on with it.
        if epoch.done and (trainer.is_last_batch or not 0 <= trainer.max_steps <= trainer.global_step):
            self._end_epoch(place)

    def _end_epoch(self, place: SimpleNamespace) -> None:
        self._trainer.fit_loop.on_advance_end()
        self._trainer.fit_loop.on_iteration_done()
        place.in_epoch = False

    def _make_validation_loaders(self, anew: bool) -> None:
        """Only together with those for training, so that a resume has one place to pass."""
        trainer, validation = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        if trainer.enable_validation and (anew or trainer.val_dataloaders is None):
            validation._combined_loader, trainer.validating = None, True
            validation.setup_data()
            trainer.training = True
        validation._last_val_dl_reload_epoch = trainer.current_epoch

    def _total(self) -> int | None:
        trainer = self._trainer
        batches, together = trainer.num_training_batches, trainer.accumulate_grad_batches
        limits = [batches * (trainer.max_epochs - trainer.current_epoch)] * (trainer.max_epochs > 0)
        if trainer.max_steps > 0:
            steps = trainer.max_steps - trainer.global_step
            epochs, rest = divmod(steps, math.ceil(batches / together)) if batches < math.inf else (0, steps)
            limits.append((epochs and epochs * batches) + rest * together)
        total = min(limits, default=math.inf)
        return None if total == math.inf else int(total)

    def _reset_clocks(self) -> None:
        for each in self._trainer.checkpoint_callbacks:
            if getattr(each, "_last_time_checked", None) is not None:
                each._last_time_checked = time.monotonic()

    # Data, rows and files.

    def _loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        state, loader = self._trainer.state, process(loader)
        if is_empty(loader := loader.original if isinstance(loader, TrainerLoader) else loader):
            return loader
        if self._trainer.training:
            return _TrainingLoader(self.driver, "train", loader)
        return TrainerLoader(self.driver, "valid" if state.fn == "fit" else state.fn.value, loader)

    def _log(self, log_metrics: Callable[..., None], metrics: dict[str, Any], step: int | None = None) -> None:
        if metrics:
            self.post({**metrics, "epoch": metrics.get("epoch", self._trainer.current_epoch)})
        log_metrics(metrics, step)

    def _save(self, save: Callable[..., None], checkpoint: Any, filepath: Any, **options: Any) -> None:
        self._journal.before_write(filepath)
        save(checkpoint, filepath, **options)

    def _skips(self, skips: Callable[[Any], bool], trainer: Any) -> bool:
        """A resume that passes an early epoch must not bring back a checkpoint that a better one has replaced."""
        return self.driver.passing or skips(trainer)

    def _exists(self, file_exists: Callable[..., bool], path: Any, trainer: Any) -> bool:
        """Lightning would write `last-v1.ckpt` beside a `last.ckpt` that a kill has left."""
        return file_exists(path, trainer) and not trainer.strategy.broadcast(self._journal.is_ahead(path))

    def _checkpoint_to_load(self, select: Callable[..., Any], stage: str, *arguments: Any, **options: Any) -> Any:
        path = select(stage, *arguments, **options)
        return None if path and stage == "fit" and self._journal.is_ahead(path) else path

    def _go_on_with(self, logger: Any) -> None:
        """A resumed run writes to the same folder, and does not log twice what it repeats on its way."""
        kinds, log_metrics = self._library.loggers, logger.log_metrics
        logger.log_metrics = lambda *given, **named: None if self.driver.repeating else log_metrics(*given, **named)
        if self.driver.ranks.rank or not isinstance(logger, kinds.CSVLogger | kinds.TensorBoardLogger):
            return
        if logger._version is None and self.driver.trains:
            logger._version = self._journal.first_choice("a logger's version", lambda: logger.version)
        if isinstance(logger, kinds.CSVLogger) and self.driver.resumed:
            with (
                audit.unheard(),
                tempfile.TemporaryDirectory() as empty,
            ):  # A new writer deletes the file that it finds.
                writer = kinds.csv_logs.ExperimentWriter(empty)
                path = os.path.join(logger.log_dir, writer.NAME_METRICS_FILE)
                if os.path.isfile(path):
                    with open(path, newline="") as file:
                        writer.metrics_keys = next(csv.reader(file), [])
                    writer.log_dir, writer.metrics_file_path, logger._experiment = logger.log_dir, path, writer
