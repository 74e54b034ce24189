"""The `checkpoint` group: when to save, what to keep, and how it is stored."""

from runner.checkpoint.policy import BestAndLatest, Checkpoints, Latest, Nothing
from runner.checkpoint.storage import SingleFile, Storage
from runner.errors import DamagedError

__all__ = ["BestAndLatest", "Checkpoints", "DamagedError", "Latest", "Nothing", "SingleFile", "Storage"]
