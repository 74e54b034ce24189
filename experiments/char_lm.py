"""A character-level LSTM, whose hidden state runs on from step to step, and across a resume."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from runner import Run, RunnerError
from runner.datasets import hold_out, read_text
from runner.tensors import detach

Hidden = tuple[Tensor, Tensor] | None


class CharLSTM(nn.Module):
    def __init__(self, characters: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(characters, 64)
        self.lstm = nn.LSTM(64, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, characters))

    def forward(self, x: Tensor, hidden: Hidden) -> tuple[Tensor, Hidden]:
        output, hidden = self.lstm(self.embed(x), hidden)
        return self.head(output), hidden


def windows(tokens: Tensor, lanes: int, length: int) -> TensorDataset:
    """Inputs and targets, in such an order that window i + lanes goes on where window i ends."""
    size = (len(tokens) - 1) // (lanes * length) * lanes * length
    if size < 1:
        raise RunnerError(f"The text is too short for {lanes} windows of {length}. Lower batch_size or length.")
    x, y = (tokens[shift : shift + size].view(lanes, -1, length).transpose(0, 1).flatten(0, 1) for shift in (0, 1))
    return TensorDataset(x, y)


@torch.no_grad()
def bits_per_character(model: CharLSTM, loader: Iterable[list[Tensor]]) -> float:
    model.eval()
    hidden, losses = None, []
    for x, y in loader:
        logits, hidden = model(x, hidden)
        losses.append(nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten()))
    return torch.stack(losses).mean().item() / math.log(2)


@torch.no_grad()
def sample(model: CharLSTM, alphabet: list[str], token: Tensor, length: int) -> str:
    model.eval()
    hidden, text = None, ""
    for _ in range(length):
        logits, hidden = model(token, hidden)
        token = torch.multinomial(logits[0].softmax(1), 1)
        text += alphabet[int(token)]
    return text


def main(run: Run) -> float:
    cfg = run.cfg
    text = read_text(cfg.text)
    alphabet = sorted(set(text))
    index = {character: number for number, character in enumerate(alphabet)}
    tokens, held_out = (torch.tensor([index[character] for character in part]) for part in hold_out(text))
    lanes = cfg.batch_size * run.world_size
    train = run.loader("train", windows(tokens, lanes, cfg.length), cfg.batch_size)
    valid = run.loader("valid", windows(held_out, lanes, cfg.length), cfg.batch_size)
    model = CharLSTM(len(alphabet), cfg.width, cfg.dropout).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)
    forward, hidden = run.parallel(model), None

    for step in run.steps(cfg.steps):
        forward.train()
        x, y = train.next()
        logits, hidden = forward(x, hidden)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        hidden = None if train.pass_ended else detach(hidden)
        run.average(bpc=loss / math.log(2))
        if (step + 1) % cfg.eval_every == 0 or step + 1 == cfg.steps:
            run.log(val_bpc=bits_per_character(model, valid))
    run.load_best()
    run.save("sample.json", sample(model, alphabet, tokens[:1, None].to(run.device), 400))
    return run.log(best_bpc=bits_per_character(model, valid))["best_bpc"]  # The mean over the ranks.
