"""Time per step, over a hand-written `DataLoader` loop's. One thread. The first epoch is not timed."""

import contextlib
import functools
import importlib.util
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks.rounds import compare
from benchmarks.workload import BATCH, SAMPLES, STEPS, Rows, learner, tensors, update
from runner import Run
from runner.drivers.context import Context
from runner.drivers.training import Training

EPOCHS = 3
"""The last is timed. The first two hold what a run does once, which `state` measures."""
Tick = Callable[..., None]


def loader(dataset: Any, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def by_hand(dataset: Any, workers: int, tick: Tick) -> None:
    (model, optimizer), batches = learner(), loader(dataset, workers)
    for _ in range(EPOCHS):
        for x, y in batches:
            update(model, optimizer, x, y)
        tick()


def floor(dataset: Any, workers: int, tick: Tick) -> None:
    (model, optimizer), (x, y) = learner(), tensors()
    for _ in range(EPOCHS):
        for keys in torch.randperm(SAMPLES).split(BATCH):
            update(model, optimizer, x[keys], y[keys])
        tick()


def ours(dataset: Any, workers: int, tick: Tick, form: str = "epochs") -> None:
    drive = functools.partial(Training, context=Context(sample_every=5))  # With the sampler, as the launcher's has.
    with tempfile.TemporaryDirectory() as folder, Run(folder, _drive=drive) as run:
        (model, optimizer), batches = learner(), run.loader("train", dataset, BATCH, True, num_workers=workers)
        run.track(model=model, optimizer=optimizer)
        if form == "epochs":
            for _ in run.epochs(EPOCHS):
                for x, y in batches:
                    run.average(loss=update(model, optimizer, x, y))
                run.log()
                tick()
        elif form == "enumerate":
            for _ in run.epochs(EPOCHS):
                for _, (x, y) in run.enumerate(batches):
                    run.average(loss=update(model, optimizer, x, y))
                run.log()
                tick()
        else:
            for _ in run.steps(EPOCHS * STEPS):
                run.average(loss=update(model, optimizer, *batches.next()))
                if batches.pass_ended:
                    run.log()
                    tick()


def lightning(dataset: Any, workers: int, tick: Tick) -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.optimizer = learner()

        def training_step(self, batch: Any) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return self.optimizer

        def on_train_epoch_end(self) -> None:
            tick()

    trainer = pl.Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Module(), loader(dataset, workers))


def accelerate(dataset: Any, workers: int, tick: Tick) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(*learner(), loader(dataset, workers))
    for _ in range(EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
            optimizer.step()
        tick()


def ignite(dataset: Any, workers: int, tick: Tick) -> None:
    from ignite.engine import Engine, Events

    model, optimizer = learner()
    engine = Engine(lambda _, batch: update(model, optimizer, *batch))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda _: tick())
    engine.run(loader(dataset, workers), EPOCHS)


def microseconds(train: Callable[..., None], dataset: Any, workers: int) -> float:
    torch.set_num_threads(1)
    torch.set_deterministic_debug_mode("default")  # A run of ours switches it on for the process.
    ticks: list[float] = []
    train(dataset, workers, lambda: ticks.append(time.perf_counter()))
    return (ticks[-1] - ticks[-2]) / STEPS * 1e6


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    forms = {f"ours, {form}": functools.partial(ours, form=form) for form in ("epochs", "enumerate", "steps")}
    own = {"hand-written": by_hand, **forms}
    peers = {peer.__name__: peer for peer in (lightning, accelerate, ignite) if importlib.util.find_spec(peer.__name__)}
    x, y = tensors()
    cases: list[tuple[str, Any, int, dict[str, Any]]] = [
        ("TensorDataset", TensorDataset(x, y), 0, own | {"floor": floor} | peers),
        ("Subset of a TensorDataset", Subset(TensorDataset(x, y), torch.randperm(SAMPLES).tolist()), 0, own),
        ("Map-style dataset, 0 workers", Rows(x, y), 0, own | peers),
        ("Map-style dataset, 2 workers", Rows(x, y), 2, own),
    ]
    for title, dataset, workers, trainers in cases:
        timed = {name: functools.partial(microseconds, train, dataset, workers) for name, train in trainers.items()}
        compare(title, timed, 41, "µs")


if __name__ == "__main__":
    main()
