"""Loads hydra-optuna-sweeper and the Optuna that it pins, which `make` installs beside the current one."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(sys.prefix, "hydras-sweeper")))

import optuna  # noqa: F401
