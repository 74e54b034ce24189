"""The command line. A command is a module here with `main(argv) -> int`, and its name in `COMMANDS`."""

import io
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from runner.errors import RunnerError, suggest
from runner.files import full_disk

if TYPE_CHECKING:
    from runner.front_ends.base import FrontEnd

RUN_THE_FUNCTION = ("eval", "verify", "export", "search", "rerun")
"""These are also given the front end."""
_READ_RUNS = ("ls", "watch", "show", "compare", "report", "plot")
COMMANDS = ("init", *_READ_RUNS, *RUN_THE_FUNCTION, "gpus", "stop", "tag", "rm", "clean")


def main(argv: list[str], script: "FrontEnd | None" = None) -> int:
    """`script` is the user's, under `runner.main`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() in ("ascii", "ansi_x3.4-1968"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # As under LC_ALL=C.
    try:
        name = argv[0] if argv and argv[0] in COMMANDS else None
        if name is not None and name not in RUN_THE_FUNCTION:
            return int(import_module(f"runner.cli.{name}").main(argv[1:]))
        if name is None and argv and argv[0].isidentifier() and script is None:
            raise RunnerError(
                f"There is no command {argv[0]}. {suggest(argv[0], COMMANDS)}\n"
                f"  To run an experiment: python -m runner +exp={argv[0]}"
            )
        front_end = script or import_module("runner.front_ends.module").Module()
        return int(import_module(f"runner.cli.{name or 'train'}").main(argv[bool(name) :], front_end))
    except RunnerError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `ls | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if not full_disk(error):
            raise
        print(f"Could not write {error.filename or 'a file'}: {error.strerror}.\n  Free some space.", file=sys.stderr)
        return 2
