"""The command line. A command is a module here with `main(argv) -> int`."""

import os
import sys
from importlib import import_module

from runner.errors import RunnerError, suggest

COMMANDS = ("init", "ls", "show", "compare", "report", "eval", "verify", "gpus", "tag", "rm", "clean")


def main(argv: list[str]) -> int:
    try:
        if argv and argv[0] in COMMANDS:
            return int(import_module(f"runner.cli.{argv[0]}").main(argv[1:]))
        if argv and argv[0].isidentifier():
            raise RunnerError(
                f"There is no command {argv[0]}. {suggest(argv[0], COMMANDS)}\n"
                f"  To run an experiment: python -m runner +exp={argv[0]}"
            )
        return int(import_module("runner.cli.train").main(argv))
    except RunnerError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `ls | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
