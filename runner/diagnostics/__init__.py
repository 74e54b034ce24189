"""Seeing inside a run: memory, GPUs, the model. torch is imported only by the functions that need it."""

from runner.diagnostics.debugger import debugger_active
from runner.diagnostics.failure import is_oom
from runner.diagnostics.formats import format_bytes, format_number
from runner.diagnostics.gpu import gpu_memory
from runner.diagnostics.hints import warn_once
from runner.diagnostics.live import live_tensors
from runner.diagnostics.memory import MemoryMonitor, process_memory
from runner.diagnostics.model import compact_repr, count_parameters, learning_rates, serialized_size

__all__ = [
    "MemoryMonitor",
    "compact_repr",
    "count_parameters",
    "debugger_active",
    "format_bytes",
    "format_number",
    "gpu_memory",
    "is_oom",
    "learning_rates",
    "live_tensors",
    "process_memory",
    "serialized_size",
    "warn_once",
]
