"""Which text from the environment a run masks, and where."""

import os
from pathlib import Path
from typing import NamedTuple

from runner.config.identity import parameters
from runner.config.keys import Config, ours
from runner.config.resolving import stored_form, variables_hidden
from runner.config.secrets import Secrets, mask, password_in
from runner.config.variables import Variables, may_be_secret
from runner.launch.changed_variables import doubtful


class Masks(NamedTuple):
    secrets: Secrets = Secrets()
    """Masked everywhere."""
    in_logs: Secrets = Secrets()
    """Those and all other text from the environment, for `run.log` and tracebacks."""


def masks_of(template: Config, project: Path) -> Masks:
    declared, read = variables_hidden(template)
    if not declared and not read:
        return Masks()
    stored = stored_form(template, project)
    variables, doubted = Variables(str(ours(stored)["entry"]), project), doubtful(parameters(stored, project))
    others = {name: variables.stand_in(name) for name in read}
    hidden = {name: others[name] for name in read if name in doubted or may_be_secret(name)}
    hidden |= {name: mask(name) for name in declared if name in os.environ}
    masks = {password: f"<password:{name}>" for name in hidden if (password := password_in(os.environ[name]))}
    masks |= {os.environ[name]: each for name, each in hidden.items()}
    return Masks(Secrets(masks), Secrets({os.environ[name]: each for name, each in others.items()} | masks))
