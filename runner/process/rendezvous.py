"""How the ranks of a run find each other, and which libraries then carry their messages."""

import contextlib
import os
import subprocess
import time
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

from runner.device import accelerator, cuda
from runner.errors import RunnerError


def whole_number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise RunnerError(f"The environment variable {name} must be a whole number, not {text!r}. Correct or unset it.")
    return int(text)


def _address() -> dict[str, str]:
    """An address and a port that every task of a Slurm step, or of submitit's local executor, works out alike."""
    env, address = os.environ, "127.0.0.1"
    if "SUBMITIT_LOCAL_JOB_ID" in env:
        job = env["SUBMITIT_LOCAL_JOB_ID"]
    elif "SLURM_STEP_NODELIST" in env:
        job = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
        if whole_number("SLURM_STEP_NUM_NODES") > 1 and "MASTER_ADDR" not in env:
            command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
            address = subprocess.check_output(command, text=True).split()[0]
    else:
        return {}
    # Below the ports that Linux hands out by itself.
    return {"MASTER_ADDR": address, "MASTER_PORT": str(15000 + zlib.crc32(job.encode()) % 15000)}


def meet(rank: int, world_size: int) -> Any:
    """Waits for all ranks, and gives a store that is theirs alone."""
    import torch.distributed as dist

    try:
        os.environ.update(_address() | os.environ)
        store = next(dist.rendezvous("env://", rank, world_size))[0]
    except (OSError, RuntimeError, ValueError, subprocess.SubprocessError) as error:
        cause = str(error).partition("\n")[0]
        raise RunnerError(
            f"Rank {rank} of {world_size} cannot meet the others: {cause}\n"
            "  Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, or start with torchrun."
        ) from None
    # torchrun's store outlives a run, and still holds the addresses from before a restart or of a sweep's last job.
    return dist.PrefixStore(f"runner/{_new_name(dist.PrefixStore('runner', store), rank, world_size)}", store)


def _new_name(store: Any, rank: int, world_size: int) -> str:
    """One that rank 0 makes up and all learn. Nodes that join and leave have no count of restarts in common."""
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.add(f"heard/{name}", 1)
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"heard/{name}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise RunnerError(f"Rank 0 has waited in vain for the other {world_size - 1} to start.")
        for asked in store.multi_get([f"asks/{other}" for other in range(1, world_size)]):
            store.set(f"answer/{asked.decode()}", name)
        time.sleep(0.005)
    return name


def backend() -> str:
    """gloo, with the library of the accelerator if there is one that torch can use."""
    import torch.distributed as dist

    if dist.is_nccl_available():
        return "gloo" if cuda.why_unavailable() else "cpu:gloo,cuda:nccl"
    kind = accelerator.kind()
    library = dist.Backend.default_device_backend_map.get(kind, "gloo") if kind else "gloo"
    return f"cpu:gloo,{kind}:{library}" if library != "gloo" and dist.is_backend_available(library) else "gloo"


@contextlib.contextmanager
def without_stdout() -> Iterator[None]:
    """In torch 2.10 gloo announces each new group there, which would spoil `eval --json`."""
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
