"""The command line. A command is a module here with `main(argv) -> int`."""

import io
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from runner.config.wording import Unworded, Wording
from runner.errors import RunnerError, suggest
from runner.files import full_disk

if TYPE_CHECKING:
    from runner.launch.script import Script

RUN_THE_FUNCTION = ("eval", "verify", "export")
COMMANDS = ("init", "ls", "show", "compare", "report", *RUN_THE_FUNCTION, "gpus", "tag", "rm", "clean")


def main(argv: list[str], script: "Script | None" = None) -> int:
    """`script` is the user's, under `runner.main`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() in ("ascii", "ansi_x3.4-1968"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # As under LC_ALL=C.
    try:
        if argv and argv[0] in COMMANDS:
            command = import_module(f"runner.cli.{argv[0]}").main
            return int(command(argv[1:], script) if argv[0] in RUN_THE_FUNCTION else command(argv[1:]))
        if argv and argv[0].isidentifier() and script is None:
            raise RunnerError(
                f"There is no command {argv[0]}. {suggest(argv[0], COMMANDS)}\n"
                f"  To run an experiment: python -m runner +exp={argv[0]}"
            )
        return int(import_module("runner.cli.train").main(argv, script))
    except RunnerError as error:
        wording = Wording(script.program if script and not isinstance(error, Unworded) else None)
        print(wording(str(error)), file=sys.stderr)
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
