"""What `run.attach` takes and refuses, in this process."""

import io

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from project import assert_same
from torch.utils.data import DataLoader

import runner
from runner import Run, RunnerError
from runner.checkpoint import Nothing
from runner.checkpoint.catalog import saved_steps

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Module(lightning.LightningModule):
    def __init__(self, at_batch=id):
        super().__init__()
        self.net, self.at_batch = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1)), at_batch

    def training_step(self, batch):
        self.at_batch(self.global_step)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def fit(folder, make, stop=None, device="cpu"):
    with Run(folder, device=device) as run:
        model = Module(lambda step: step == stop and run.stop())
        runner.attach(lightning.Trainer(accelerator=run.device.type, max_epochs=2, **QUIET)).fit(model, make(run))
        return model.state_dict()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "make",
    [
        lambda run: DataLoader(torch.randn(8, 2), 2, shuffle=True),
        lambda run: Doubling(torch.randn(8, 2), 2, shuffle=True),
        lambda run: torch.randn(4, 2, 2),
        lambda run: run.loader("train", torch.randn(8, 2), 2, shuffle=True),
    ],
    ids=["usual", "subclass", "tensor", "ours"],
)
def test_any_iterable_of_batches_goes_on_in_mid_pass(tmp_path, make, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a card")
    device = f"cuda:{torch.cuda.device_count() - 1}" if device == "cuda" else device
    assert fit(tmp_path / "stopped", make, stop=5, device=device) is None
    assert_same(fit(tmp_path / "stopped", make, device=device), fit(tmp_path / "whole", make, device=device))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")
def test_the_trainers_take_the_runs_card(tmp_path):
    from transformers import Trainer, TrainingArguments

    with Run(tmp_path, device=f"cuda:{torch.cuda.device_count() - 1}") as run:
        assert run.attach(lightning.Trainer(**QUIET)).strategy.root_device == run.device
        trainer = run.attach(Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path / "trainer")))
        assert trainer.model.weight.device == trainer.args.device == run.device and trainer.args.n_gpu == 1
        assert run.attach(Accelerator()).prepare(torch.nn.Linear(1, 1)).weight.device == run.device


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.nn.Linear(1, 1), "not a Linear"),
        (lambda: lightning.Trainer, "not the class Trainer"),
        (lambda: lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", **QUIET), "ddp_spawn"),
        (lambda: lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **QUIET), "2 process.*\n.*torchrun"),
        (lambda: lightning.Trainer(accelerator="cpu", val_check_interval="00:00:01:00", **QUIET), "is a time"),
        (lambda: [each := Accelerator(cpu=True), each.prepare(torch.nn.Linear(1, 1))][0], "after accelerator.prepare"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(tmp_path, make, words):
    with Run(tmp_path) as run, pytest.raises(RunnerError, match=words):
        run.attach(make())


def test_an_untested_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.99.0rc1")
    with Run(tmp_path) as run, pytest.raises(RunnerError, match=r"lightning 2.99.0rc1(.|\n)*lightning>=2.5,<2.7"):
        run.attach(lightning.Trainer(accelerator="cpu", **QUIET))


def test_with_no_run_the_error_says_how_to_have_one():
    with pytest.raises(RunnerError, match=r"main\(cfg, run\)"):
        runner.attach(Accelerator(cpu=True))


def test_a_trainers_default_does_not_turn_deterministic_kernels_off(tmp_path):
    with Run(tmp_path) as run:
        run.attach(lightning.Trainer(accelerator="cpu", deterministic=False, benchmark=True, **QUIET))
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark


def test_accelerate_ends_an_accumulation_with_a_pass_of_next(tmp_path):
    def updates(stop=None):
        GradientState._reset_state()
        with Run(tmp_path) as run:
            accelerator, made = run.attach(Accelerator(cpu=True, gradient_accumulation_steps=2)), []
            train = accelerator.prepare(DataLoader(torch.arange(3)))
            for step in run.steps(6):
                batch = train.next()
                with accelerator.accumulate():
                    made += [batch.item()] * accelerator.sync_gradients
                if step == stop:
                    run.stop()
            return made

    assert updates(stop=3) is None and updates() == [1, 2, 1, 2]


class Curriculum(torch.utils.data.Sampler):
    epoch = 0

    def __len__(self):
        return 1

    def __iter__(self):
        self.epoch += 1
        return iter([self.epoch - 1])


def test_a_sampler_is_drawn_once_for_each_epoch(tmp_path):
    with Run(tmp_path) as run:
        train, seen = run.attach(Accelerator(cpu=True)).prepare(DataLoader(torch.arange(9), sampler=Curriculum())), []
        for _ in run.epochs(3):
            for batch in train:
                seen.append(batch.item())
    assert seen == [0, 1, 2]


def train_by_hand(accelerator, take, steps):
    weight = torch.ones(1, requires_grad=True)
    for _ in range(steps):
        accelerator.backward((weight * take()).sum())
    return weight.grad.item()


def cycle(loader):
    while True:
        yield from loader


@pytest.mark.parametrize(
    "taking",
    [lambda train: iter(train).__next__, lambda train: cycle(train).__next__, lambda train: lambda: 1],
    ids=["next", "cycle", "no loader"],
)
def test_training_where_no_stop_can_save_is_refused_after_a_warm_up(tmp_path, taking):
    with Run(tmp_path) as run:
        accelerator = run.attach(Accelerator(cpu=True))
        take = taking(accelerator.prepare(DataLoader(torch.ones(30))))
        assert train_by_hand(accelerator, take, 20) == 20
        with pytest.raises(RunnerError, match=r"run.steps\(n\)"):
            train_by_hand(accelerator, take, 1)


def test_it_is_not_refused_without_checkpoints(tmp_path):
    with Run(tmp_path, checkpoint=Nothing()) as run:
        assert train_by_hand(run.attach(Accelerator(cpu=True)), lambda: 1, 30) == 30


def test_below_a_loop_it_is_refused_with_that_loop_saved(tmp_path):
    with pytest.raises(RunnerError, match="code=current"), Run(tmp_path) as run:
        accelerator = run.attach(Accelerator(cpu=True))
        for batch in accelerator.prepare(DataLoader(torch.ones(30))):
            train_by_hand(accelerator, batch.item, 1)
        train_by_hand(accelerator, lambda: 1, 30)
    assert saved_steps(tmp_path / "checkpoints")[0] == 30


@pytest.mark.parametrize(("is_plain", "ignores_skip"), [(True, False), (True, True), (False, False)])
def test_hugging_face_saves_in_the_middle_of_an_update_and_scales_it_as_alone(tmp_path, is_plain, ignores_skip):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

    words = Tokenizer(models.WordLevel({str(n): n for n in range(7)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)

    def collate(texts):
        batch = tokenizer(texts, return_tensors="pt")
        batch.update({} if is_plain else {"file": io.BytesIO()})
        return batch

    class Own(Trainer):
        def training_step(self, model, inputs, *more):
            self.seen += inputs.tokens()
            self.stop(self.seen)
            return super().training_step(model, inputs, *more)

        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).square().mean()

    def train(attach, stop=id):
        torch.manual_seed(0)
        options = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1, "num_train_epochs": 2}
        options |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False, "optim": "sgd"}
        arguments = TrainingArguments(tmp_path / "out", use_cpu=True, ignore_data_skip=ignores_skip, **options)
        trainer = attach(Own(torch.nn.Embedding(7, 2), arguments, collate, list("0123456")))
        trainer.seen, trainer.stop = [], stop
        return trainer.train().training_loss, trainer.model.weight.tolist(), trainer.seen, trainer.state.epoch

    def attached(stop_at=None):
        with Run(tmp_path / "run") as run:
            return train(run.attach, lambda seen: len(seen) == stop_at and run.stop())

    for batch, update in ((2, 1), (5, 2), (8, 3)):
        assert attached(batch) is None
        assert saved_steps(tmp_path / "run/checkpoints")[0] == (batch if is_plain else update)
    assert attached() == train(lambda trainer: trainer)


def test_a_hugging_face_subclass_may_make_its_own_loader(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Own(Trainer):
        def get_train_dataloader(self):
            return DataLoader([{"x": x} for x in torch.arange(6.0)[:, None]], 2, shuffle=True)

        def compute_loss(self, model, inputs, **_):
            self.stop(self.state.global_step)
            return model(inputs["x"]).square().mean()

    def train(name, stop=None):
        with Run(tmp_path / name) as run:
            trainer = run.attach(Own(torch.nn.Linear(1, 1), TrainingArguments(run.dir / "own", use_cpu=True)))
            trainer.stop = lambda step: step == stop and run.stop()
            with pytest.raises(RunnerError, match="hyperparameter_search"):
                trainer.train(trial={})
            return trainer.train().training_loss

    assert train("stopped", stop=3) is None and train("stopped") == train("whole")
