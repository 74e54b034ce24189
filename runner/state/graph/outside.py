"""Where the walk ends: the world outside the process, and what is about the process or its display."""

import functools
import io
import logging
import mmap
import multiprocessing.connection
import multiprocessing.process
import socket
import subprocess
import threading
import types

OTHER_PROCESSES = (
    socket.socket,
    subprocess.Popen,
    multiprocessing.process.BaseProcess,
    multiprocessing.connection.Connection,
)
RESOURCES = (*OTHER_PROCESSES, io.IOBase, threading.Thread, logging.Logger)
"""A library's object that owns one of these belongs to the outside too."""
_CODE = (types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, property, classmethod, mmap.mmap)
LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
TRAINERS = (*LIGHTNINGS, "lightning.fabric", "lightning_fabric", "accelerate", "transformers.trainer")
"""Their objects hold a loop's state beside their loggers, so they are saved without what they own of the outside."""
_LOGGERS = ("comet", "csv_logs", "litlogger", "mlflow", "neptune", "tensorboard", "wandb")
_OF_LIGHTNING = [
    f"{package}.{module}"
    for package in LIGHTNINGS
    for module in ("callbacks.progress", "profilers", *(f"loggers.{name}" for name in _LOGGERS))
]
_PACKAGES = (
    *("runner.run", "runner.loop", "runner.loader", "runner.microbatches", "runner.checkpoint", "runner.logger"),
    *(
        "runner.adapters",
        "fsspec",
        "accelerate.tracking",
        "transformers.integrations.integration_utils",
        *_OF_LIGHTNING,
    ),
    *("logging", "threading", "_thread", "queue", "_queue", "multiprocessing", "concurrent", "asyncio", "os", "psutil"),
    *("tempfile", "zipfile", "tarfile", "_csv", "csv", "sqlite3", "h5py", "lmdb", "inspect", "typing", "_abc", "hydra"),
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "torch.utils.tensorboard"),
    *("matplotlib", "pygame", "IPython", "ipykernel", "_pytest", "unittest", "hypothesis", "contextlib", "warnings"),
    *("tokenizers", "transformers.tokenization", "sentencepiece", "tiktoken", "datasets", "pyarrow"),
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops", "torch.distributed", "torch.profiler"),
    *("torch.amp.autocast_mode", "torch.autograd", "torch.cuda", "torch._C._distributed_c10d", "_contextvars"),
)
_STATE_ALL_THE_SAME = ("multiprocessing.sharedctypes", "torch.cuda.amp.grad_scaler")


def is_from(module: object, packages: tuple[str, ...]) -> bool:
    return isinstance(module, str) and any(
        module == name or module.startswith((f"{name}.", f"{name}_") if "." in name else f"{name}.")
        for name in packages
    )


@functools.lru_cache(maxsize=4096)
def is_outside_module(name: object) -> bool:
    return is_from(name, _PACKAGES) and not is_from(name, _STATE_ALL_THE_SAME)


def is_outside(kind: type) -> bool:
    """A class that merely derives from a mixin, such as `Generic`, is not."""
    bases = (base for base in kind.__mro__ if base is kind or base.__module__ not in ("typing", "contextlib"))
    return issubclass(kind, (*RESOURCES, *_CODE)) or any(is_outside_module(base.__module__) for base in bases)
