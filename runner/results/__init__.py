"""Reading runs back. Nothing here imports torch or Hydra, or writes into a run's folder."""

from runner.results.search import find_runs, load_run
from runner.results.stored_run import StoredRun

__all__ = ["StoredRun", "find_runs", "load_run"]
