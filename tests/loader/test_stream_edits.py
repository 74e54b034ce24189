"""Streams that the loop changes, or whose state is awkward, in runs that are stopped."""

import re

import numpy as np
import pytest
import torch
from stops import assert_resumes_everywhere, attempt
from torch.utils.data import IterableDataset

from runner import RunnerError
from runner.loader import seeded_loader


@pytest.fixture(autouse=True)
def no_alarm(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "not exact" in each.getMessage()]


class Curriculum(IterableDataset):
    """A change shows only in the next pass."""

    def __init__(self):
        self.level, self.weights, self.mix, self.rows_read = 1, [1, 1], np.ones(2), 0

    def __iter__(self):
        scale = self.level + self.weights[0] + self.mix[0]
        for row in range(8):
            self.rows_read += 1
            yield row * scale


class Seekable(Curriculum):
    at = 0

    def __iter__(self):
        while self.at < 8:
            self.at += 1
            yield (self.at - 1) * (self.level + 2)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Offset(IterableDataset):
    """Its state before the first row of a pass is still the end of the pass before."""

    at = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, 9):
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


class Epochs(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (row + 100 * self.epoch for row in range(8))


class Noise(IterableDataset):
    def __init__(self):
        self.draw = np.random.normal

    def __iter__(self):
        return (self.draw() for _ in range(8))


def reading(make, inside=lambda train: None, between=lambda train, epoch: None, **options):
    def main(run, tick):
        train, seen = run.loader("train", make(), 2, num_workers=0, **options), []
        for epoch in run.epochs(3):
            between(train, epoch)
            for i, rows in run.enumerate(train):
                seen.append([*rows.tolist(), np.random.rand()])
                if i == 1:
                    inside(train)
                tick(run)
        return seen

    return main


def raise_level(train, *_):
    train.dataset.level += 1


def raise_weight(train, *_):
    train.dataset.weights[0] += 1


def raise_mix(train, *_):
    train.dataset.mix[0] += 1


@pytest.mark.parametrize("edit", [raise_level, raise_mix])
def test_a_change_to_a_stream_with_lanes_is_saved(tmp_path, edit):
    seen = assert_resumes_everywhere(tmp_path, reading(Curriculum, between=edit, lanes=1))
    assert [rows[1] for rows in seen[::4]] == [4, 5, 6]


@pytest.mark.parametrize("edit", [raise_level, raise_weight, raise_mix])
def test_the_witness_names_a_lost_change_to_a_stream_without_lanes(tmp_path, caplog, edit):
    main = reading(Curriculum, inside=edit)
    assert attempt(tmp_path, main, stop=2) is None
    attempt(tmp_path, main)  # A `Run` of one's own is marked where a command is refused.
    assert re.search(r"not exact.*\n.*Curriculum\.(level|weights|mix) of loader 'train'", caplog.text)
    caplog.clear()


@pytest.mark.parametrize("stream", [Curriculum, Seekable])
def test_what_reading_changes_and_what_a_resume_sets_again_raise_no_alarm(tmp_path, stream):
    main = reading(stream, between=lambda train, epoch: setattr(train.dataset, "level", epoch))
    seen = assert_resumes_everywhere(tmp_path, main)
    assert [rows[1] for rows in seen[::4]] == [2, 3, 4]


def test_a_state_that_lags_behind_the_start_of_a_pass_resumes(tmp_path):
    seen = assert_resumes_everywhere(tmp_path, reading(Offset))
    assert [rows[:2] for rows in seen] == [[1, 2], [3, 4], [5, 6], [7, 8]] * 3


def test_a_pass_inside_a_pass_leaves_its_epoch_in_the_stream_after_a_resume_too(tmp_path):
    main = reading(Epochs, inside=list)
    assert attempt(tmp_path / "stopped", main, stop=1) is None
    stopped, whole = (attempt(tmp_path / name, main) for name in ("stopped", "whole"))
    assert [rows[:2] for rows in stopped] == [rows[:2] for rows in whole]


def test_a_lane_that_holds_the_global_generator_draws_from_the_seeded_one(tmp_path):
    seen = assert_resumes_everywhere(tmp_path, reading(Noise, lanes=1))
    assert len({rows[0] for rows in seen}) == 12


@pytest.mark.parametrize("options", [{}, {"lanes": 1}])
def test_streams_can_be_chained(tmp_path, options):
    seen = attempt(tmp_path, reading(lambda: Offset() + Offset(), **options))
    assert torch.tensor(seen[:8])[:, :2].flatten().tolist() == [*range(1, 9)] * 2


class Refilling(IterableDataset):
    def __iter__(self):
        buffer = torch.zeros(1)
        return (buffer.fill_(number) for number in range(4))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_stream_that_fills_one_buffer_again_is_right_with_lanes_and_refused_without(batch_size):
    assert [each.item() for each in seeded_loader(Refilling(), batch_size, lanes=1, num_workers=0)] == [0, 1, 2, 3]
    with pytest.raises(RunnerError, match="writes over a row"):
        list(seeded_loader(Refilling(), batch_size))


class Ring(IterableDataset):
    def __iter__(self):
        slots = torch.zeros(5)
        return (slots[number % 5].fill_(number) for number in range(9))


def test_a_ring_that_is_shorter_than_two_batches_is_refused():
    assert torch.cat(list(seeded_loader(Ring(), 2))).tolist() == list(range(9))
    with pytest.raises(RunnerError, match="writes over a row"):
        list(seeded_loader(Ring(), 3))
