import os

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from common import BATCH, Data, loader, maybe_stop, net, start, total
from tqdm import tqdm


def train(cfg, run):
    naming = ProjectConfiguration("saved", automatic_checkpoint_naming=cfg.form == "numbered", total_limit=2)
    options = {"cpu": not cfg.card, "mixed_precision": cfg.mixed, "project_config": naming}
    accelerator, model = Accelerator(gradient_accumulation_steps=2, **options), net()
    if run:
        run.attach(accelerator)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    batches = run.loader("train", Data(True), BATCH, True) if cfg.form == "ours" else loader(cfg, True)
    model, optimizer, scheduler, batches, valid, extra = accelerator.prepare(
        model, optimizer, scheduler, batches, loader(cfg, False), loader(cfg, True)
    )
    seen = updates = first = 0
    if cfg.form == "latest" and (saved := sorted(name for name in os.listdir() if name.startswith("epoch-"))):
        accelerator.load_state(saved[-1])
        first = int(saved[-1][6:]) + 1
    if cfg.form == "by_hand":
        first = sum(name.startswith("done-") for name in os.listdir())
    for epoch in run.epochs(cfg.epochs) if cfg.form == "ours" else range(first, cfg.epochs):
        model.train()
        summed = 0.0
        both = zip(batches, extra, strict=True) if cfg.form == "zipped" else tqdm(batches, disable=None)
        both = accelerator.skip_first_batches(batches, 2) if cfg.form == "skipping" and not epoch else both
        for index, batch in enumerate(both):
            seen += 1
            maybe_stop(seen)
            batch, shift = (batch[0], batch[1]["x"].mean()) if cfg.form == "zipped" else (batch, 0)
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(batch["x"] + shift), batch["labels"])
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            summed, updates = summed + loss.item() * index, updates + accelerator.sync_gradients
            if accelerator.is_main_process:
                accelerator.log({"loss": loss, "step": updates, "note": object()})
            if updates == cfg.max_steps:
                break
        model.eval()
        losses = []
        for batch in valid:
            with torch.no_grad():
                own = torch.nn.functional.cross_entropy(model(batch["x"]), batch["labels"], reduction="none")
            losses.append(accelerator.gather_for_metrics(own))
        accelerator.log({"eval_loss": torch.cat(losses).mean(), "train": {"sum": summed, "epoch": epoch}})
        if cfg.form in ("latest", "numbered"):
            accelerator.save_state(f"epoch-{epoch}")
        if cfg.form == "by_hand":
            open(f"done-{epoch}", "w").close()
    maybe_stop("end")
    return {"weights": total(model), "updates": updates, "samples": len(torch.cat(losses))}


if __name__ == "__main__":
    start(train, __file__)
