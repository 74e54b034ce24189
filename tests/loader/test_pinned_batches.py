"""Batches on their way to a card. In this stand-in a copy from pinned memory is as late as can be: it is a view."""

import pytest
import torch

from runner.loader import Plain, Seeded
from runner.loader.cursor import Loader
from runner.loader.source import Request


@pytest.fixture
def pins(monkeypatch):
    """The tensors that were pinned."""
    made, to = [], torch.Tensor.to

    def is_pinned(tensor):
        return any(each.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() for each in made)

    def pin_memory(tensor, device=None):
        if not is_pinned(tensor):
            made.append(tensor := torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))
        return tensor

    def move(tensor, where, **keys):
        if where != torch.device("cuda"):
            return to(tensor, where, **keys)
        return tensor if keys["non_blocking"] and is_pinned(tensor) else tensor.clone()

    for name, function in {"is_pinned": is_pinned, "pin_memory": pin_memory, "to": move}.items():
        monkeypatch.setattr(torch.Tensor, name, function)
    for name, answer in {"is_available": True, "current_device_index": 0, "set_device_index": None}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer: answer)
    return made


class Refilled(torch.utils.data.Dataset):
    def __init__(self):
        self.buffer = torch.zeros(3).pin_memory()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"filled": self.buffer.fill_(index), "expanded": torch.tensor([index]).expand(2, 2**14)}


def batches(option, dataset, batch_size, **options):
    request = Request("train", dataset, batch_size, False, 0, torch.device("cuda"), 2, options=options)
    loader = Loader(request, option.source(request))
    found = list(loader)
    loader.close()
    return found


@pytest.mark.parametrize("options", [{}, {"pin_memory": False}])
def test_a_pinned_buffer_may_be_filled_again_and_a_tensor_may_be_expanded(pins, options):
    for index, batch in enumerate(batches(Seeded(), Refilled(), None, num_workers=0, **options)):
        assert batch["filled"].unique().tolist() == batch["expanded"].unique().tolist() == [index]


def expanded(samples):
    return torch.tensor(samples).expand(2**14, -1), "text"


@pytest.mark.parametrize("option", [Seeded, Plain])
def test_a_workers_batch_is_pinned_once(pins, option):
    found = batches(option(), list(range(6)), 2, num_workers=1, collate_fn=expanded, persistent_workers=False)
    assert [(numbers[-1].tolist(), text) for numbers, text in found] == [([n, n + 1], "text") for n in (0, 2, 4)]
    assert len(pins) == 3 and all(numbers.is_pinned() for numbers, _ in found)
