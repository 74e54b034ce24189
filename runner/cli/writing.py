"""What the commands that write a page or a figure share."""

from importlib.util import find_spec
from pathlib import Path

from runner.directory.destinations import check_destination
from runner.errors import RunnerError
from runner.files import atomic_write
from runner.results.tables import printable


def require_extra(what: str, *libraries: str) -> None:
    for name in (name for name in libraries if find_spec(name) is None):
        raise RunnerError(f"{what} needs {name}.\n  pip install 'exact-runner[report]'")


def check_output(typed: Path, *suffixes: str) -> Path:
    output = typed.expanduser()
    if output.suffix.lower() not in suffixes or output.is_dir():
        raise RunnerError(f"-o needs the name of a {' or '.join(suffixes)} file, not {printable(str(output))}")
    check_destination(output.absolute())
    return output


def write_output(output: Path, content: bytes) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output) as file:
            file.write(content)
    except OSError as error:
        raise RunnerError(printable(f"{output} cannot be written: {error.strerror}")) from None
