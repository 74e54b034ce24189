"""Time per step of an attached trainer, over the same trainer alone. One thread. The last of three epochs is timed."""

import contextlib
import functools
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.rounds import compare
from benchmarks.workload import BATCH, Rows, learner, tensors
from runner import Run
from runner.drivers.context import Context
from runner.drivers.training import Training

EPOCHS = 3
Tick = Callable[[], None]


class Work(NamedTuple):
    name: str
    data: Rows
    learner: Callable[[], tuple[torch.nn.Module, torch.optim.Optimizer]]

    @property
    def steps(self) -> int:
        return len(self.data) // BATCH


def transformer() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """It reads a sample as 16 tokens."""
    nn = torch.nn
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    model = nn.Sequential(nn.Unflatten(1, (16, 4)), nn.Linear(4, 64), layers, nn.Flatten(), nn.Linear(1024, 10))
    return model, torch.optim.AdamW(model.parameters())


def attach(run: Run | None, trainer: Any) -> Any:
    return run.attach(trainer) if run else trainer


def with_lightning(work: Work, folder: str, run: Run | None, tick: Tick) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.optimizer = work.learner()

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> Any:
            return self.optimizer

        def on_train_epoch_end(self) -> None:
            tick()

    trainer = lightning.Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    attach(run, trainer).fit(Module(), DataLoader(work.data, BATCH, shuffle=True))


def with_hugging_face(work: Work, folder: str, run: Run | None, tick: Tick) -> None:
    class Ticking(TrainerCallback):
        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            tick()

    class Scoring(Trainer):
        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
            return cross_entropy(model(inputs["x"]), inputs["y"])

    def collate(samples: Any) -> dict[str, Any]:
        return dict(zip("xy", default_collate(samples), strict=True))

    settings = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False, "report_to": []}
    arguments = TrainingArguments(folder, BATCH, EPOCHS, use_cpu=True, **settings)
    model, optimizer = work.learner()
    attach(
        run, Scoring(model, arguments, collate, work.data, optimizers=(optimizer, None), callbacks=[Ticking()])
    ).train()


def with_accelerate(work: Work, folder: str, run: Run | None, tick: Tick) -> None:
    accelerator = attach(run, Accelerator(cpu=True))
    model, optimizer, batches = accelerator.prepare(*work.learner(), DataLoader(work.data, BATCH, shuffle=True))
    for _ in run.epochs(EPOCHS) if run else range(EPOCHS):
        for number, (x, y) in enumerate(batches, 1):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            if number == work.steps:
                tick()


def microseconds(train: Callable[..., None], work: Work, is_attached: bool) -> float:
    torch.set_num_threads(1)
    torch.set_deterministic_debug_mode("default")  # A run of ours switches it on for the process.
    ticks: list[float] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.ExitStack() as stack,
    ):
        drive = functools.partial(Training, context=Context(sample_every=5))  # With the sampler, as the launcher's has.
        run = stack.enter_context(Run(folder, _drive=drive)) if is_attached else None
        train(work, folder, run, lambda: ticks.append(time.perf_counter()))
    return (ticks[-1] - ticks[-2]) / work.steps * 1e6


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    x, y = tensors()
    few = 12 * BATCH
    for work in (
        Work("A small transformer", Rows(x[:few], y[:few]), transformer),
        Work("The MLP", Rows(x, y), learner),
    ):
        for train in (with_lightning, with_hugging_face, with_accelerate):
            timed = {
                name: functools.partial(microseconds, train, work, name != "alone") for name in ("alone", "attached")
            }
            compare(f"{work.name} {train.__name__.replace('_', ' ')}", timed, 21, "µs")


if __name__ == "__main__":
    main()
