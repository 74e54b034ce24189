"""`logger=wandb`."""

import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from itertools import chain, islice

from runner.errors import RunnerError, require_choice
from runner.logger.sender import Feed, Sender
from runner.spelling import KEY

__all__ = ["WandB"]

__all__ = ["WandB"]

DEFAULTS = (
    ("WANDB_ERROR_REPORTING", "false"),
    ("WANDB_INIT_TIMEOUT", "20"),
    # The run records its own machine and resource use, and these would describe the helper.
    ("WANDB_X_DISABLE_META", "true"),
    ("WANDB_X_DISABLE_MACHINE_INFO", "true"),
    ("WANDB_X_DISABLE_STATS", "true"),
)


class WandB(Sender):
    """Sends the config and the rows to Weights & Biases. Options left out come from `WANDB_*` variables."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] | None = None,
        mode: str | None = None,
        timeout: float = 60,
    ) -> None:
        if mode is not None:
            require_choice(f"{KEY}logger.wandb.mode", mode, ("online", "offline", "disabled"))
        if isinstance(tags, str) or not isinstance(tags, Sequence | None):
            raise RunnerError(f"{KEY}logger.wandb.tags must be a list such as [baseline], not {tags!r}")
        names = {"project": project, "entity": entity, "group": group, "mode": mode}
        super().__init__(
            "wandb",
            _send,
            timeout,
            tags=[str(tag) for tag in tags] if tags else None,
            **{key: str(value) for key, value in names.items() if value is not None},
        )


def _send(feed: Feed) -> None:
    for name, value in DEFAULTS:
        os.environ.setdefault(name, value)
    os.environ.setdefault("WANDB_PROJECT", re.sub(r"[/\\#?%:]", "-", feed.name)[:128])
    os.environ.pop("WANDB_SERVICE", None)  # That of a `wandb.init` in the experiment, which may end first.
    import wandb

    try:
        run = wandb.init(
            id=feed.uid,
            name=os.environ.get("WANDB_NAME") or feed.folder.parent.name,
            dir=feed.folder.parent,
            config=feed.config,
            resume="allow",
            allow_val_change=True,
            settings=wandb.Settings(console="off", x_stats_pid=feed.pid),
            **feed.options,
        )
        if run.offline:
            # An offline run cannot be resumed, so it is written afresh and replaces the earlier attempts.
            for earlier in feed.folder.glob(f"offline-run-*-{feed.uid}*"):
                if not earlier.samefile(run.settings.sync_dir):
                    shutil.rmtree(earlier)
        elif not run.disabled:
            feed.say(logging.INFO, str(run.url))
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        # W&B's own step must rise with every row, so it is the row's number. A resumed run thereby says how
        # many rows it has, including those that a crash left past the checkpoint.
        for number, row in islice(enumerate(chain.from_iterable(feed.batches())), run.step, None):
            row["_timestamp"] = row.pop("time")
            for name, kind, path in feed.take_media(row):
                # The name becomes part of a path in W&B's folder.
                key = "/".join(re.sub(r'^\.*$|[\\<>:"|?*\x00-\x1f]', "_", part) for part in name[:150].split("/"))
                if kind == "image":
                    row[key] = wandb.Image(str(path))
                else:
                    stored = json.loads(path.read_bytes())
                    row[key] = wandb.Histogram(np_histogram=(stored["counts"], stored["edges"]))
            run.log(row, step=number, commit=True)
        if feed.status == "stopped":
            run.mark_preempting()
        run.finish(exit_code=0 if feed.status == "finished" else 1)
    finally:
        wandb.teardown(exit_code=1)
