"""The `Trainer` of transformers, and its subclasses. An iteration is one batch."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import transformers.trainer
from accelerate import skip_first_batches
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from runner.adapters.accelerate import take_place
from runner.adapters.base import Attachment
from runner.adapters.journal import Journal
from runner.adapters.loaders import is_empty
from runner.adapters.prepared import Prepared
from runner.adapters.waiting_batches import is_plain, pack, unpack
from runner.drivers.base import Driver
from runner.seeding import derive, seed_everything

OLDEST, NEWEST = (5, 3), (5, 27)
_TIMES = ("_runtime", "_samples_per_second", "_steps_per_second", "_tokens_per_second", "_model_preparation_time")
"""The endings of the trainer's own measures of speed. Each row has its time already."""
_LOOP = ("_inner_training_loop", "_run_epoch")


class _NextBatch(BaseException):
    """Leaves the trainer's epoch between two batches."""


Place = SimpleNamespace
"""What the trainer's epoch keeps in variables of its own. It reads all batches of an update first: `size` is their
number, `items` that of their labels, and `waiting` holds those that are yet to be trained on."""


class _RestOfUpdate(list[Any]):
    """The trainer steps at the last batch of this list, and scales each loss by the length of the whole."""

    def __init__(self, trainer: Any, place: Place, now: list[Any]) -> None:
        """`now` are the batches of this iteration."""
        super().__init__([*now, *place.waiting])
        self._trainer, self._place, self._now = trainer, place, now

    def __iter__(self) -> Iterator[Any]:
        self._trainer.current_gradient_accumulation_steps = self._place.size
        for batch in self._now:
            self._place.batch += 1
            yield batch
        if self._place.waiting:
            raise _NextBatch


class _RestOfPass:
    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _skipping(loader: Any, batches: int) -> Any:
    return loader if isinstance(loader, _RestOfPass) else skip_first_batches(loader, batches)


class _Rows(TrainerCallback):
    def __init__(self, post: Callable[[dict[str, Any]], None]) -> None:
        self._post = post

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._post({name: value for name, value in logs.items() if not name.endswith(_TIMES)})


class Adapter(Attachment):
    def __init__(self, driver: Driver, journal: Journal, trainer: Any, package: str) -> None:
        super().__init__(driver, package, OLDEST, NEWEST)
        self._trainer, self._journal, self._role = trainer, journal, "other data"
        self._evaluated: dict[Any, tuple[Any, Any]] = {}
        self._pass: tuple[Prepared, Place] | None = None
        self._has_read, self._ignores_skip = False, trainer.args.ignore_data_skip
        self._check()
        self._take_place()
        self._take_seed()
        if not driver.trains:  # `eval` scores the checkpoint that it was asked for, and deletes none of the trainer's.
            trainer.args.load_best_model_at_end, trainer.args.save_total_limit = False, None
        accelerator = trainer.accelerator
        accelerator.prepare_data_loader = functools.partial(self._loader, accelerator.prepare_data_loader)
        trainer.get_train_dataloader = functools.partial(self._as, "train", trainer.get_train_dataloader)
        trainer.get_eval_dataloader = functools.partial(self._eval_loader, trainer.get_eval_dataloader)
        trainer.get_batch_samples = functools.partial(self._batches, trainer.get_batch_samples)
        trainer.train = functools.partial(self._train, trainer.train)
        trainer._run_epoch, trainer.get_resumed_dataloader = self._run_epochs, _skipping
        transformers.trainer.skip_first_batches = _skipping  # Older versions have no hook for it.
        trainer._save_checkpoint = functools.partial(self._save, trainer._save_checkpoint)
        trainer.add_callback(_Rows(self.post))

    def _check(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        for name in (name for name in _LOOP if getattr(type(trainer), name) is not getattr(Trainer, name)):
            raise self.refuse(
                f"{type(trainer).__name__}, which has a {name} of its own,", "Use run.epochs in that loop"
            )
        if args.auto_find_batch_size:
            raise self.refuse("auto_find_batch_size, which follows the free memory,", "Give the batch size")
        if getattr(args, "enable_jit_checkpoint", False):
            raise self.refuse("enable_jit_checkpoint, which takes SIGTERM,", "Turn it off, since the run saves then")

    def _take_place(self) -> None:
        trainer, args, device = self._trainer, self._trainer.args, self.driver.device
        take_place(self, trainer.accelerator, "use_cpu=True")
        if device.type == "cuda" and not trainer.is_model_parallel:  # It has chosen cuda:0, or all cards.
            vars(args).update(_setup_devices=device, _n_gpu=1)
            trainer._train_batch_size = args.train_batch_size
            if trainer.place_model_on_device:
                trainer._move_model_to_device(trainer.model, device)

    def _take_seed(self) -> None:
        """The trainer has seeded the generators anew. A seed that it was given is mixed in, so both can be swept."""
        args, seed = self._trainer.args, self.driver.setup.seed
        if args.seed == seed:
            return
        is_default = args.seed == inspect.signature(TrainingArguments).parameters["seed"].default
        args.seed = (seed if is_default else derive(seed, args.seed)) % 2**32
        seed_everything(args.seed)

    # The loop.

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        trainer, start = self._trainer, resume_from_checkpoint
        if named.get("trial", given[0] if given else None) is not None:
            raise self.refuse("hyperparameter_search", "Sweep with -m, which makes each trial a run")
        if start is True:
            start = get_last_checkpoint(trainer.args.output_dir) if os.path.isdir(trainer.args.output_dir) else None
        handler = trainer.callback_handler
        handler.on_epoch_begin = lambda args, state, control: control  # Only the loop knows whether one begins.
        try:
            return train(None if start and self._journal.is_ahead(start) else start, *given, **named)
        finally:
            vars(handler).pop("on_epoch_begin", None)

    def _run_epochs(self, **given: Any) -> None:
        """It is called for the first epoch, and does them all."""
        trainer, loader = self._trainer, given["train_dataloader"]
        if not isinstance(loader, Prepared):
            given["train_dataloader"] = loader = self._as("train", self._loader, lambda each: each, loader)
        del trainer.callback_handler.on_epoch_begin
        self.note_wrapper(given["model"])
        self._make_eval_loaders()
        place, state = Place(epoch=given["epoch"], batch=given["steps_trained_in_current_epoch"]), trainer.state
        vars(place).update(in_epoch=False, is_stopped=False, waiting=[], size=0, items=None)
        together, length = trainer.args.gradient_accumulation_steps, given["steps_in_epoch"]

        def batches_in(updates: int) -> int:
            epochs, more = divmod(updates, given["num_update_steps_per_epoch"])
            return int(epochs * length + more * together)

        total = batches_in(state.max_steps) - batches_in(state.global_step)
        if self.longest_pass < length:
            given["steps_in_epoch"] = self.longest_pass
            given["num_update_steps_per_epoch"] = math.ceil(self.longest_pass / together)
        variables = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        variables |= {"trainer": trainer, "its place": place, "loaders": [each for _, each in self._evaluated.values()]}

        def has_more() -> bool:
            return not place.is_stopped and state.global_step < state.max_steps and place.epoch < state.num_train_epochs

        with self.loop(variables, total, has_more, self._reset_bars) as batches:
            for _ in batches:
                self._batch(place, given)
        trainer.control.should_training_stop = True

    def _batch(self, place: Place, given: dict[str, Any]) -> None:
        """Has the trainer go on with an epoch as it does after its own checkpoints, and leaves after one batch."""
        trainer, loader, args = self._trainer, given["train_dataloader"], self._trainer.args
        trainer.control.should_training_stop = False  # The run that this one makes longer has left it set.
        if not place.in_epoch:
            self._begin_epoch(place, given)
        self._pass, self._has_read, trainer._load_rng_state = (loader, place), False, id
        self._ignores_skip, args.ignore_data_skip = args.ignore_data_skip, False  # Until it has taken its place.
        where = {"epoch": place.epoch, "epochs_trained": place.epoch, "resume_from_checkpoint": "here"}
        where["steps_trained_in_current_epoch"] = place.batch
        where["train_dataloader"] = _RestOfPass(map(loader.on_device, loader.rest_of_pass()))
        try:
            with loader.in_use():
                Trainer._run_epoch(trainer, **given | where)
        except _NextBatch:
            pass
        else:
            is_at_end, place.waiting = trainer.state.global_step >= trainer.state.max_steps, []
            place.is_stopped = trainer.control.should_training_stop and not is_at_end
            if not is_at_end or loader.pass_ended or place.batch >= given["steps_in_epoch"]:
                place.epoch, place.batch, place.in_epoch = place.epoch + 1, 0, False  # Else a longer run goes on here.
        finally:
            del trainer._load_rng_state
            self._pass = None

    def _begin_epoch(self, place: Place, given: dict[str, Any]) -> None:
        trainer, loader = self._trainer, given["train_dataloader"]
        trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
        loader.set_epoch(place.epoch)
        loader.begin_pass(place.epoch)
        place.in_epoch = True
        if given["resume_from_checkpoint"] is not None and place.epoch == given["epoch"]:  # That of another run.
            for _ in range(place.batch):
                loader.next_in_pass()
            trainer._load_rng_state(given["resume_from_checkpoint"])

    def _batches(self, get: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self._pass is None:
            return get(*given, **named)
        loader, place = self._pass
        if self._has_read and not loader.pass_ended:
            raise _NextBatch
        self._has_read, self._trainer.args.ignore_data_skip = True, self._ignores_skip
        if place.waiting:
            return _RestOfUpdate(self._trainer, place, [unpack(place.waiting.pop(0))]), place.items
        batches, place.items = get(*given, **named)
        rest, place.size = list(map(pack, batches[1:])), len(batches)
        place.waiting = rest if is_plain([rest, place.items]) else []  # Or else the update is one iteration.
        return _RestOfUpdate(self._trainer, place, batches[: 1 if place.waiting else None]), place.items

    def _reset_bars(self) -> None:
        for each in self._trainer.callback_handler.callbacks:
            if isinstance(each, ProgressCallback) and each.training_bar is not None:
                each.current_step = each.training_bar.n

    # Data and files.

    def _as(self, role: str, make: Callable[..., Any], *given: Any) -> Any:
        before, self._role = self._role, role
        try:
            return make(*given)
        finally:
            self._role = before

    def _loader(self, prepare: Callable[..., Any], given: Any, **options: Any) -> Any:
        if isinstance(given, Prepared) or is_empty(given):
            return given
        accelerator = self._trainer.accelerator
        return Prepared(self.driver, self._role, given, accelerator, lambda each: prepare(each, **options))

    def _make_eval_loaders(self) -> None:
        """One that is made inside the loop would cost a resume a replay."""
        trainer, data = self._trainer, self._trainer.eval_dataset
        for name in () if data is None else data if isinstance(data, dict) else [None]:
            trainer.get_eval_dataloader(name)

    def _eval_loader(self, make: Callable[..., Any], eval_dataset: Any = None) -> Any:
        """Those of the trainer's own datasets are made once."""
        trainer, own = self._trainer, self._trainer.eval_dataset
        if eval_dataset is not None and eval_dataset is not own and not isinstance(eval_dataset, str):
            return make(eval_dataset)
        name = eval_dataset if isinstance(eval_dataset, str) else None
        parts = own[name] if name else own, trainer.data_collator, trainer.args.eval_batch_size
        known, _ = self._evaluated.get(name, ((None,) * 3, None))
        if known[0] is not parts[0] or known[1] is not parts[1] or known[2] != parts[2]:
            self._evaluated[name] = parts, self._as(f"valid {name or ''}".strip(), make, eval_dataset)
        return self._evaluated[name][1]

    def _save(self, save: Callable[..., None], model: Any, trial: Any) -> None:
        if self.driver.passing:  # It would count as the newest, and a later one would be deleted for it.
            return
        trainer = self._trainer
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        self._journal.before_write(os.path.join(trainer._get_output_dir(trial), name))
        save(model, trial)
