"""What the user typed for a run: the keys, the options of config groups, and the whole command."""

import os
import shlex
from collections.abc import Iterator

from runner.config.keys import prefix_in, setting
from runner.directory.record import read_origin
from runner.errors import RunnerError
from runner.mirror import views
from runner.results.search import load_run
from runner.results.stored_run import StoredRun

_MOST_ANCESTORS = 100
STORED_AS_TARGET = ("seeding", "loader")
"""Groups of the runner's whose whole option is one parameter, and whose default is none."""


def parent_of(run: StoredRun) -> StoredRun | None:
    """The run that this one continues, if it is still there."""
    if not (link := run.record.parent):
        return None
    try:
        parent = load_run(run.dir.resolve() / str(link.get("dir")))
    except RunnerError:
        return None
    return parent if parent.id == link.get("id") else None


def ancestry(run: StoredRun) -> list[StoredRun]:
    """The run, its parent, and so on."""
    line = [run]
    while len(line) <= _MOST_ANCESTORS and (parent := parent_of(line[-1])):
        line.append(parent)
    return line


def _bare(key: str) -> str:
    """Beside a project's own config, the runner's keys are typed as `runner.seed` and `runner/device`."""
    return key.lstrip("+~").removeprefix("runner.").removeprefix("runner/")


def _package(group: str) -> str:
    """Where a group's keys stand: `model/head` fills `model.head`, and `optimizer@second` fills `second`."""
    return _bare(group).rpartition("@")[2].replace("/", ".")


def _overrides(run: StoredRun) -> Iterator[tuple[str, str]]:
    for word in run.record.command or ():
        key, _, value = str(word).partition("=")
        yield _package(key), value


class Typed:
    """A child run has what was typed for its ancestors too."""

    def __init__(self, run: StoredRun) -> None:
        line, params = ancestry(run), run.record.params
        self.keys: set[str] = set()
        """The keys that were given a value."""
        self.options: dict[str, str] = {}
        """By the key under which each group stands. A record with no `choices` tells only those that were typed."""
        self.complete = run.record.command is not None and not line[-1].record.parent
        for each in reversed(line):
            for key, value in _overrides(each):
                if key in params:
                    is_group = params[key] == {} or key in STORED_AS_TARGET
                else:
                    is_group = any(name.startswith(f"{key}.") for name in params)
                if is_group and value and not value.startswith("{"):
                    self.options[key] = value
                else:
                    self.keys.add(key)
            choices = each.record.choices
            for group, option in choices.items() if isinstance(choices, dict) else ():
                if option is not None and not group.startswith("hydra"):
                    self.options[_package(group)] = ",".join(map(str, option)) if type(option) is list else str(option)


def template(run: StoredRun) -> str:
    """The config as YAML, before its interpolations were resolved."""
    return str(read_origin(run.dir).template)


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A terminal must not see the control codes, and the shell must get them back.
    plain = set(range(32, 127)) - set(b"\\'")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def beside(run: StoredRun, stored: str, start: str = ".") -> str:
    """A path that the record holds relative to the run's folder, as seen from `start`."""
    if run.view:
        return str(views.beside(run.view.address, stored) or ".")
    return os.path.relpath(os.path.realpath(run.dir / stored), os.path.realpath(start))


def _program(run: StoredRun) -> str:
    return " ".join(["python", *map(_quote, shlex.split(str(run.record.program or "-m runner")))])


def _in_project(run: StoredRun, command: str, anywhere: bool) -> str:
    project = beside(run, run.record.project) if run.record.project and not run.view else None
    if project is None or (project == "." and not anywhere):
        return command
    return f"cd {_quote(os.path.abspath(project))} && {command}"


def reproducing_command(run: StoredRun, anywhere: bool = False) -> str | None:
    """The command that started the run, with its drawn seed, and nothing that would erase or refuse it."""
    if not run.record.command and not run.record.program:
        return None
    words, project = [], beside(run, run.record.project) if run.record.project and not run.view else "."
    for word in map(str, run.record.command or ()):
        name, _, value = word.lstrip("+").partition("=")
        key = _bare(name) if name.startswith("runner") or not prefix_in(run.params) else None
        if key == "resume" and value.lower() not in ("true", "false", "null"):
            link = run.record.parent or {}
            # `latest` names another run by now, and a path may have moved.
            step = f"@{link['step']}" if link.get("went_back") else ""
            words.append(f"{name}={beside(run, link['dir'], project)}{step}" if link.get("dir") else word)
        elif key == "seed" and value.lower() == "null" and "seed" in run.params and not prefix_in(run.params):
            words.append(f"{name}={run.params['seed']}")
        elif key not in ("overwrite", "resume"):
            words.append(word)
    if (
        not prefix_in(run.params)
        and "seed: null" in template(run).splitlines()
        and (seed := f"seed={run.params.get('seed')}") not in words
    ):
        words.append(seed)  # The experiment's own file asked for a drawn seed.
    if prefix_in(run.params) and f"{prefix_in(run.params)}seed" in run.params and "\n  seed: null" in template(run):
        words.append(f"runner.seed={setting(run.params, 'seed')}")
    return _in_project(run, " ".join([_program(run), *map(_quote, words)]), anywhere)


def whole_place(run: StoredRun) -> str:
    return run.place if run.view else os.path.abspath(run.dir)


def naming_command(run: StoredRun, anywhere: bool = False) -> str:
    """It goes on with this very run, or prints its result."""
    word = f"{'runner.resume' if prefix_in(run.params) else 'resume'}={whole_place(run) if anywhere else run.place}"
    command = f"{_program(run)} {_quote(word)}"
    return _in_project(run, command, anywhere) if anywhere else command


def resuming_command(run: StoredRun, anywhere: bool = False) -> str | None:
    has_work = run.has_begun and run.status not in ("finished", "running", "queued")
    return naming_command(run, anywhere) if has_work else None


def is_found_again(run: StoredRun) -> bool:
    """Whether `reproducing_command` leads to this run. If not, it trains a duplicate."""
    lines, typed = template(run).splitlines(), Typed(run).options.get("directory", "hashed")
    is_drawn = "seed=null" in map(str.lower, map(_bare, map(str, run.record.command or ())))
    is_drawn = is_drawn or "seed: null" in lines or bool(prefix_in(run.params) and "  seed: null" in lines)
    is_timestamped = any(line.endswith("runner.directory.Timestamped") for line in lines)
    return not (is_drawn or is_timestamped or run.record.rerun_of) and typed in ("hashed", "named")


def rerunning_command(run: StoredRun) -> str | None:
    """It needs nothing but the run's folder."""
    return None if run.record.parent or not run.has_begun else f"python -m runner rerun {_quote(run.place)}"
