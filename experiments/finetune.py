"""Fine-tunes a Hugging Face language model on the paragraphs of a text, with accumulation and warm-up."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from runner import Run, RunnerError
from runner.datasets import read_text

Batch = dict[str, Tensor]


def load_pretrained(name: str) -> tuple[Any, nn.Module]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ModuleNotFoundError as error:
        raise RunnerError(f"finetune needs {error.name}. Install it with: pip install transformers") from None
    try:
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise RunnerError(f"pretrained must be a causal language model's name or folder.\n  {error}") from None
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    return tokenizer, model.float()


def tokenize(tokenizer: Any, length: int, texts: list[str]) -> Batch:
    return dict(tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt"))


def targets_in(batch: Batch) -> Tensor:
    return batch["attention_mask"][:, 1:].sum()


def mean_loss(model: nn.Module, batch: Batch) -> Tensor:
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
    targets = tokens.masked_fill(mask == 0, -100)  # cross_entropy ignores -100.
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())


@torch.no_grad()
def validate(run: Run, model: nn.Module, loader: Iterable[Batch], name: str) -> float:
    model.eval()
    for batch in loader:
        run.average(targets_in(batch), **{name: mean_loss(model, batch)})
    return run.log()[name]


def main(run: Run) -> float:
    cfg = run.cfg
    paragraphs = list(dict.fromkeys(p.strip() for p in read_text(cfg.text).split("\n\n") if len(p.split()) >= 20))
    if not 0 < cfg.validation < len(paragraphs):
        raise RunnerError(f"The text has {len(paragraphs)} paragraphs of 20 words or more. Set validation below that.")
    tokenizer, model = load_pretrained(cfg.pretrained)
    collate = functools.partial(tokenize, tokenizer, cfg.length)
    train = run.loader("train", paragraphs[: -cfg.validation], cfg.batch_size, shuffle=True, collate_fn=collate)
    valid = run.loader("valid", paragraphs[-cfg.validation :], cfg.batch_size, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.to(run.device).parameters(), lr=cfg.lr)

    def warm_up_then_decay(step: int) -> float:
        return min((step + 1) / max(cfg.warmup, 1), (cfg.steps - step) / max(cfg.steps - cfg.warmup, 1))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    forward = run.parallel(model)

    for step in run.steps(cfg.steps):  # A step is one update of the weights.
        forward.train()
        batches = [train.next() for _ in range(cfg.accumulate)]
        targets = sum(map(targets_in, batches))
        for batch in batches:
            loss = mean_loss(forward, batch)
            (loss * targets_in(batch) / targets).backward()  # Every token weighs the same, whatever its batch.
            run.average(targets_in(batch), loss=loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.log(lr=scheduler.get_last_lr()[0])
        scheduler.step()
        if (step + 1) % cfg.eval_every == 0 or step + 1 == cfg.steps:
            validate(run, model, valid, "val_loss")
    run.load_best()
    return math.exp(validate(run, model, valid, "best_loss"))  # The perplexity.
