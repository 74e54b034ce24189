from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, get_worker_info

from runner import Run


class Packed(IterableDataset[Tensor]):
    """Rows of bytes that run on from one paragraph into the next. Each lane reads its own paragraphs."""

    def __init__(self, paragraphs: list[bytes], length: int) -> None:
        self.paragraphs, self.length = paragraphs, length
        self.read, self.rest = 0, b""

    def __iter__(self) -> Iterator[Tensor]:
        lane: Any = get_worker_info()
        own = self.paragraphs[lane.id :: lane.num_workers]
        while len(self.rest) > self.length or self.read < len(own):
            if len(self.rest) > self.length:
                row, self.rest = self.rest[: self.length + 1], self.rest[self.length :]
                yield torch.tensor(list(row))
            else:
                self.read, self.rest = self.read + 1, self.rest + own[self.read] + b"\n\n"

    def state_dict(self) -> dict[str, Any]:  # With these two a resume seeks, and need not read the pass again.
        return {"read": self.read, "rest": self.rest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.read, self.rest = state["read"], state["rest"]


class Gpt(nn.Module):
    def __init__(self, length: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Parameter(torch.randn(length, width))
        block = dict[str, Any](dim_feedforward=4 * width, dropout=dropout, batch_first=True, norm_first=True)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, **block) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss of guessing each byte from those before it."""
        x = self.tokens(rows[:, :-1]) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), rows[:, 1:].flatten())


def main(run: Run) -> float:
    cfg = run.cfg
    text = Path(cfg.text).read_text("utf-8") if cfg.text else "\n\n".join(topics.values())
    paragraphs = list(dict.fromkeys(text.encode().split(b"\n\n")))
    held_out = len(paragraphs) // 20
    split = {"batch_size": cfg.batch_size, "microbatches": cfg.microbatches, "lanes": cfg.microbatches}
    train = run.loader("train", Packed(paragraphs[held_out:], cfg.length), shuffle=True, buffer=500, **split)
    valid = run.loader("valid", Packed(paragraphs[:held_out], cfg.length), **split)
    model = Gpt(cfg.length, cfg.width, cfg.layers, cfg.dropout).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)

    @torch.no_grad()
    def validate() -> float:
        model.eval()
        for batch in valid:
            for rows in batch:
                run.average(len(rows), val_loss=model(rows))
        model.train()
        return float(run.log()["val_loss"])

    for step in run.steps(cfg.steps):
        for rows in train.next():  # This rank's microbatches. After them, .grad is the mean over the whole batch.
            (loss := model(rows)).backward()
            run.average(len(rows), loss=loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % cfg.eval_every == 0 or step + 1 == cfg.steps:
            validate()
    run.load_best()
    return validate()
