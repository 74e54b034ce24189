"""Time per step of an attached trainer, over the same trainer alone. One thread. The last of three epochs is timed."""

import contextlib
import functools
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.rounds import compare
from benchmarks.workload import BATCH, STEPS, Rows, learner, tensors
from runner import Run
from runner.drivers.context import Context
from runner.drivers.training import Training

EPOCHS = 3
Attach = Callable[[Any], Any]
Tick = Callable[[], None]


def with_lightning(data: Rows, folder: str, attach: Attach, tick: Tick) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.optimizer = learner()

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> Any:
            return self.optimizer

        def on_train_epoch_end(self) -> None:
            tick()

    trainer = lightning.Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    attach(trainer).fit(Module(), DataLoader(data, BATCH, shuffle=True))


def with_hugging_face(data: Rows, folder: str, attach: Attach, tick: Tick) -> None:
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
    model, optimizer = learner()
    attach(Scoring(model, arguments, collate, data, optimizers=(optimizer, None), callbacks=[Ticking()])).train()


def with_accelerate(data: Rows, folder: str, attach: Attach, tick: Tick) -> None:
    accelerator = attach(Accelerator(cpu=True))
    model, optimizer, batches = accelerator.prepare(*learner(), DataLoader(data, BATCH, shuffle=True))
    for _ in range(EPOCHS):
        for number, (x, y) in enumerate(batches, 1):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            if number == STEPS:
                tick()


def microseconds(train: Callable[..., None], data: Rows, is_attached: bool) -> float:
    torch.set_num_threads(1)
    torch.set_deterministic_debug_mode("default")  # A run of ours switches it on for the process.
    ticks: list[float] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.ExitStack() as stack,
    ):
        drive = functools.partial(Training, context=Context(sample_every=5))  # With the sampler, as the launcher's has.
        attach = stack.enter_context(Run(folder, _drive=drive)).attach if is_attached else lambda trainer: trainer
        train(data, folder, attach, lambda: ticks.append(time.perf_counter()))
    return (ticks[-1] - ticks[-2]) / STEPS * 1e6


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    data = Rows(*tensors())
    for train in (with_lightning, with_hugging_face, with_accelerate):
        timed = {
            name: functools.partial(microseconds, train, data, name == "attached") for name in ("alone", "attached")
        }
        compare(train.__name__.replace("_", " ").capitalize(), timed, 21, "µs")


if __name__ == "__main__":
    main()
