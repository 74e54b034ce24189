import importlib
import os
from collections import Counter

import torch
import torchmetrics
from common import loader, maybe_stop, net, note, start, total

L = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))
HOOKS = ["on_train_epoch_start", "on_train_batch_end", "on_validation_epoch_end", "on_train_epoch_end", "on_train_end"]


class Module(L.LightningModule):
    def __init__(self, form):
        super().__init__()
        self.net, self.form, self.batches = net(), form, 0
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.automatic_optimization = form != "manual"

    def training_step(self, batch):
        self.batches += 1
        maybe_stop(self.batches)
        batch, extra = (batch["main"], batch["extra"]["x"].mean()) if self.form == "combined" else (batch, 0)
        logits = self.net(batch["x"] + extra)
        loss = torch.nn.functional.cross_entropy(logits, batch["labels"])
        self.accuracy(logits, batch["labels"])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(logits))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        if self.form != "manual":
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers()[: 1 + self.batches % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def validation_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"])
        self.log("eval_loss", loss, sync_dist=True, batch_size=len(batch["x"]))

    def test_step(self, batch):
        self.log("test_mean", self.net(batch["x"]).mean(), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        if self.form == "manual":
            return [torch.optim.Adam(self.net[layer].parameters(), 0.05) for layer in (0, 3)]
        optimizer, kinds = torch.optim.AdamW(self.parameters(), 0.05), torch.optim.lr_scheduler
        plateau = {"scheduler": kinds.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5), "monitor": "loss_epoch"}
        by_step = {"scheduler": kinds.ExponentialLR(optimizer, 0.95), "interval": "step"}
        return [optimizer], [by_step, kinds.StepLR(optimizer, 1, 0.8), plateau]


class Data(L.LightningDataModule):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg

    def train_dataloader(self):
        main = loader(self.cfg, True)
        if self.cfg.form == "reloaded":
            main.dataset.x += self.trainer.current_epoch
        return {"main": main, "extra": loader(self.cfg, False)} if self.cfg.form == "combined" else main

    def val_dataloader(self):
        return loader(self.cfg, False)

    test_dataloader = val_dataloader


class Counting(L.Callback):
    def __init__(self):
        self.calls = Counter()

    def on_validation_start(self, trainer, module):
        if trainer.train_dataloader is not None and module.form == "usual":
            self.calls["seen"] += len(next(iter(trainer.train_dataloader))["x"])


def counter(name):
    def hook(self, trainer, *_):
        self.calls[name] += 1
        trainer.sanity_checking or note(name)

    return hook


for name in HOOKS:
    setattr(Counting, name, counter(name))


def fit(cfg, run):
    model, counting, home = Module(cfg.form), Counting(), run.dir if run else "alone"
    stopping = L.callbacks.EarlyStopping("eval_loss", min_delta=9, patience=2 if cfg.form == "early" else 99)
    saving = L.callbacks.ModelCheckpoint(
        f"{home}/own" if cfg.form == "latest" else None, monitor="eval_loss", save_last=True
    )
    trainer = L.Trainer(
        accelerator="auto" if cfg.card else "cpu",
        precision={"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(cfg.mixed),
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_epochs=cfg.epochs,
        max_steps=cfg.max_steps,
        accumulate_grad_batches=1 if cfg.form == "manual" else 2,
        val_check_interval=1.0 if cfg.stream or cfg.form == "reloaded" else 2,
        reload_dataloaders_every_n_epochs=int(cfg.form == "reloaded"),
        log_every_n_steps=1,
        callbacks=[counting, stopping, saving],
        logger=L.loggers.CSVLogger(home),
    )
    if run:
        run.attach(trainer)
    trainer.fit(model, Data(cfg), ckpt_path="last" if cfg.form in ("early", "latest") else None)
    maybe_stop("end")
    weights = total(model)
    (tested,) = trainer.test(model, Data(cfg), ckpt_path="best", verbose=False)
    files = sorted(os.listdir(os.path.dirname(saving.best_model_path)))
    return {"weights": weights, "waited": stopping.wait_count, **counting.calls, **tested, "files": " ".join(files)}


def train(cfg, run):
    if cfg.form == "folds":
        folds = []
        for _ in run.epochs(2):
            folds.append(fit(cfg, run)["weights"])
        return {"weights": sum(folds)}
    return fit(cfg, run)


if __name__ == "__main__":
    start(train, __file__)
