"""`python -m runner export RUN -o FILE`: a module's whole weights, as a plain state dict."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.cli.eval import Evaluating, add_checkpoint_arguments, chosen_checkpoint, evaluate
from runner.config import pieces
from runner.config.keys import ours
from runner.config.secrets import reveal
from runner.directory.destinations import check_destination
from runner.directory.folder import recover
from runner.directory.names import BEST, CHECKPOINTS, LATEST
from runner.errors import RunnerError, suggest
from runner.front_ends.base import FrontEnd
from runner.mirror.copies import checkpoint, records
from runner.mirror.fetching import complete
from runner.results import StoredRun
from runner.results.obtaining import obtain
from runner.snapshot.importer import Importer
from runner.spelling import PROGRAM

if TYPE_CHECKING:
    from runner.drivers.base import Driver


class _Arrived(BaseException):
    """Ends the experiment once its objects hold the checkpoint."""


def _file(run: StoredRun, wanted: str) -> Path:
    recover(run.dir)
    path = run.dir / CHECKPOINTS / {"best": BEST, "latest": LATEST}.get(wanted, f"step-{wanted}.pt")
    complete(run.dir, checkpoint(path.name))
    if not path.exists():
        kept = [name.removeprefix("step-") for name in run.checkpoints if not name.startswith("best-")]
        raise RunnerError(f"{run.dir} has no checkpoint {wanted}. {suggest(wanted, kept)}")
    return path


def _rebuilt(run: StoredRun, wanted: str, front_end: FrontEnd, command: list[str]) -> dict[str, Any]:
    """The tracked objects, for a checkpoint that leaves out what the experiment's code builds."""

    from runner.state.views import view

    def arrived(driver: "Driver") -> None:
        raise _Arrived({name: view(each) for name, each in driver.state.registry.objects.items()})

    task = Evaluating(front_end)
    task.checkpoint, task.on_arrival = wanted, arrived
    try:
        evaluate(task, run, [], command)
    except _Arrived as end:
        return dict(end.args[0])
    raise RunnerError(f"The experiment of {run.dir} ended before it had reached the checkpoint.")


def main(argv: list[str], front_end: FrontEnd) -> int:
    parser = argparse.ArgumentParser(f"python {PROGRAM} export", description="Write a module's whole weights.")
    add_checkpoint_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="ends in .safetensors or .pt")
    parser.add_argument("--name", help="the module's name in the checkpoint (default: model, or the only one)")
    arguments = parser.parse_args(argv)
    output, run = arguments.output.absolute(), obtain(arguments.run, arguments.root, records)
    arguments.checkpoint = chosen_checkpoint(run, arguments.checkpoint)
    if output.suffix not in (".safetensors", ".pt"):
        raise RunnerError(f"The file's name must end in .safetensors or .pt, and it is {output.name}.")
    check_destination(output)
    front_end.start()
    from runner.checkpoint import exporting

    with Importer(front_end.sources()):
        storage = pieces.build("checkpoint.storage", reveal(pieces.group_nodes(ours(run.config))["checkpoint.storage"]))
        saved = exporting.Saved(_file(run, arguments.checkpoint), storage)
    objects = _rebuilt(run, arguments.checkpoint, front_end, ["export", *argv]) if saved.lacks_frozen else saved.objects
    name, weights = exporting.choose(objects, arguments.name)
    weights = saved.whole(weights)
    exporting.write(output, weights)
    print(f"Wrote {len(weights)} entries of {name}, as of step {saved.step}, to {arguments.output}")
    return 0
