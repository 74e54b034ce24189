"""Reading runs back. Importing this imports neither torch nor Hydra, and nothing here writes into a run's folder."""

from runner.results.search import find_runs as find_runs
from runner.results.search import load_run as load_run
from runner.results.stored_run import StoredRun as StoredRun
