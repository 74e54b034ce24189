import os
from collections import Counter

import torch
from common import BATCH, Data, Stream, maybe_stop, net, note, start, total, workers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

HOOKS = ["on_epoch_begin", "on_step_end", "on_evaluate", "on_epoch_end", "on_train_end"]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def adapted():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.2, fan_in_fan_out=True))


def tokens(samples):
    ids = torch.stack([each["x"] for each in samples]).mul(9).long() % 8
    return {"input_ids": ids, "labels": ids}


class Own(Trainer):
    batches = 0

    def training_step(self, *given):
        self.batches += 1
        maybe_stop(self.batches)
        return super().training_step(*given)


class Counting(TrainerCallback):
    def __init__(self):
        self.calls = Counter()


def counter(name):
    def hook(self, *_, **__):
        self.calls[name] += 1
        note(name)

    return hook


for name in HOOKS:
    setattr(Counting, name, counter(name))


def train(cfg, run):
    model, counting, is_peft = adapted() if cfg.form == "peft" else Model(), Counting(), cfg.form == "peft"
    home = str(run.dir / "trainer") if run else "alone"
    arguments = TrainingArguments(
        home,
        use_cpu=not cfg.card,
        bf16=cfg.mixed == "bf16",
        fp16=cfg.mixed == "fp16",
        num_train_epochs=cfg.epochs,
        max_steps=cfg.max_steps,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        lr_scheduler_type="constant" if cfg.form == "constant" else "cosine",
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        dataloader_num_workers=workers() * (not cfg.stream),
        train_sampling_strategy="random" if cfg.augments else "sequential",
        remove_unused_columns=not is_peft,
        report_to=[],
        **{} if run else {"seed": cfg.seed},
    )
    stopping = EarlyStoppingCallback(2 if cfg.form == "early" else 99, early_stopping_threshold=9)
    trainer = Own(
        model,
        arguments,
        tokens if is_peft else None,
        (Stream if cfg.stream else Data)(cfg.augments),
        (Stream if cfg.stream else Data)(cfg.augments, 7),
        compute_metrics=lambda scored: {"samples": len(scored.label_ids)},
        callbacks=[counting, stopping],
    )
    if run:
        run.attach(trainer)
    done = trainer.train(get_last_checkpoint(home) if os.path.isdir(home) else None)
    maybe_stop("end")
    scores = {name: value for name, value in trainer.evaluate().items() if name in ("eval_loss", "eval_samples")}
    history = sum(row.get("loss", 0) for row in trainer.state.log_history)
    return {"weights": total(model), "loss": done.training_loss, "history": history, **scores, **counting.calls}


if __name__ == "__main__":
    start(train, __file__)
