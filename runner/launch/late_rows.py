"""Sends a finished run's rows to the loggers that were down while it trained."""

import contextlib
import logging

from runner.config import pieces
from runner.config.keys import ours
from runner.config.resolving import place, resolve
from runner.directory.lock import Lock
from runner.directory.names import METRICS
from runner.directory.record import RunRecord
from runner.directory.rows import read_rows
from runner.errors import RunningError
from runner.launch import entry
from runner.launch.plan import Plan
from runner.logger import RunInfo
from runner.logger.delivery import Delivery, named, unsent
from runner.snapshot.importer import Importer


def are_owed(plan: Plan, record: RunRecord | None) -> bool:
    return bool(record and unsent(plan.folder, record.uid))


def send(plan: Plan, record: RunRecord | None) -> None:
    if record is None or not are_owed(plan, record):
        return
    folder, template = plan.folder.absolute(), plan.spec.seeded_as(record).template
    masked, revealed = (place(resolve(template, reveal=reveal), str(folder)) for reveal in (False, True))
    saved_code = folder if plan.wants_saved_code(record) else None
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(Lock(folder).release)
        except (RunningError, OSError):  # Another process is at it, or the run is not this user's to write.
            return
        stack.enter_context(Importer(plan.spec.sources, saved_code))
        owed = unsent(folder, record.uid)
        built = named([pieces.build(key, node) for key, node in pieces.logger_nodes(ours(revealed)).items()])
        loggers = {name: logger for name, logger in built.items() if name in owed}
        if loggers:
            logging.getLogger("runner").info("Sending the missing rows to %s.", ", ".join(loggers))
            rows, config = folder / METRICS, entry.storable(masked)
            run = RunInfo(folder, record.name, record.uid, config, record.step, lambda: read_rows(rows))
            Delivery(loggers, run, rows.stat().st_size if rows.exists() else 0).close("finished")
