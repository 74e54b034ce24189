"""This process's place among the ranks, and the few things that they must agree on."""

import contextlib
import datetime
import io
import json
import os
import pickle
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from runner.errors import MisuseError, RunnerError
from runner.process.rendezvous import backend, meet, whole_number, without_stdout

_PATIENCE = datetime.timedelta(days=7)  # Rank 0 may work alone for long, and a dead rank is noticed at once.
_REPORT_TIME = datetime.timedelta(seconds=10)
_LOST = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe|[Ss]ocket.* closed)")


@dataclass
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """How many ranks share this process's CPUs."""
    apart: dict[int, int] = field(default_factory=dict)
    """The ranks that do not see the run's folder, each with the one that keeps the copy on its disk."""
    _group: Any = field(default=None, repr=False)
    _store: Any = field(default=None, repr=False)
    _failed: bool = field(default=False, repr=False)
    _places: Counter[str] = field(default_factory=Counter, repr=False)

    @classmethod
    def from_environment(cls) -> "Ranks":
        """Reads what torchrun sets, or else submitit's local executor, or else srun."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, size = whole_number("RANK"), whole_number("WORLD_SIZE")
            if rank >= size:
                raise RunnerError(f"RANK is {rank}, and WORLD_SIZE is {size}. Ranks count from 0.")
            return cls(rank, size, whole_number("LOCAL_RANK"), whole_number("LOCAL_WORLD_SIZE", 1))
        if "SUBMITIT_LOCAL_GLOBALID" in env:
            rank, size = whole_number("SUBMITIT_LOCAL_GLOBALID"), whole_number("SUBMITIT_LOCAL_NTASKS", 1)
            return cls(rank, size, rank, size)
        # SLURM_NTASKS is also set in a batch script, where there is only one process.
        if (size := whole_number("SLURM_STEP_NUM_TASKS")) > 1 and "SLURM_PTY_PORT" not in env:
            # srun gives each task CPUs of its own, so none shares them.
            return cls(whole_number("SLURM_PROCID"), size, whole_number("SLURM_LOCALID"))
        return cls()

    @contextlib.contextmanager
    def joined(self, default_group: bool) -> Iterator[None]:
        """Without `default_group`, torch's is left for the experiment to make."""
        if self.world_size == 1:
            yield
            return
        import torch.distributed as dist

        self._store = meet(self.rank, self.world_size)
        self._store.set_timeout(_PATIENCE)  # NCCL's first use waits there for rank 0.
        # A group of its own keeps the runner's messages off the GPU and out of the gradients' order. It is unknown
        # to torch.distributed, so it does not matter when the experiment makes or destroys the default one.
        with without_stdout():
            self._group = self._private_group("messages")
            if default_group:
                self.make_default_group()
        try:
            yield
        finally:
            self._group = None
            # NCCL would wait for ranks that are waiting for this one.
            if dist.is_initialized() and (dist.get_backend() == "gloo" or not self._failed):
                dist.destroy_process_group()

    def _private_group(self, name: str) -> Any:
        """A gloo group of all ranks, which torch.distributed does not keep in its tables."""
        import torch
        import torch.distributed as dist

        store, kind = (
            dist.PrefixStore(f"{name}/{self._store.add(f'{name}/{self.rank}', 1)}", self._store),
            dist.ProcessGroup.BackendType.GLOO,
        )
        group = dist.ProcessGroup(store, self.rank, self.world_size)
        group._set_default_backend(kind)
        group._register_backend(
            torch.device("cpu"), kind, dist.ProcessGroupGloo(store, self.rank, self.world_size, _PATIENCE)
        )
        return group

    def make_default_group(self) -> None:
        import torch.distributed as dist

        if self.world_size > 1 and not dist.is_initialized():
            # NCCL connects at its first use, by which time each rank has taken its card.
            dist.init_process_group(backend(), None, _PATIENCE, self.world_size, self.rank, self._store)

    def group_for(self, device_type: str) -> Any:
        """A new group of all ranks, for tensors on such a device and on the CPU, whatever the experiment's own is."""
        import torch.distributed as dist

        if device_type == "cpu":
            return self._private_group("gradients")
        self.make_default_group()
        return dist.new_group(timeout=_PATIENCE, backend=backend())

    def make_group_of_one(self) -> None:
        """For code that shards its model whatever the number of ranks. A launcher's variables let it make its own."""
        import torch.distributed as dist

        if self.world_size == 1 and not dist.is_initialized() and "MASTER_ADDR" not in os.environ:
            with without_stdout():
                dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)

    def fix_order_of_sums(self) -> None:
        """In deterministic mode, keeps NCCL off NVLS, which sums in no fixed order. Call it before NCCL's first use."""
        import torch

        if self.world_size > 1 and torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("NCCL_NVLS_ENABLE", "0")

    def for_thread(self, name: str) -> "Ranks":
        """The same ranks, for the messages of another thread."""
        return replace(self, _group=self._private_group(name)) if self.world_size > 1 else self

    def new_place(self, name: str) -> str:
        """One that is the same for each rank's first call with `name`, for each one's second, and so on."""
        self._places[name] += 1
        return f"{name}/{self._places[name]}"

    def announce(self, place: str, word: str) -> None:
        self._store.set(f"post/{place}/{self.rank}", word)

    def post(self, place: str, word: str, seconds: float) -> dict[int, str]:
        """What each rank that gets to `place` in time says there. It needs no rank to be alive but this one."""
        if self.world_size == 1:
            return {0: word}
        keys, deadline = {rank: f"post/{place}/{rank}" for rank in range(self.world_size)}, time.monotonic() + seconds
        self.announce(place, word)
        while not (everyone := self._store.check(list(keys.values()))) and time.monotonic() < deadline:
            time.sleep(0.01)
        came = {rank: key for rank, key in keys.items() if everyone or self._store.check([key])}
        return {
            rank: said.decode() for rank, said in zip(came, self._store.multi_get(list(came.values())), strict=True)
        }

    def take_back(self, place: str) -> None:
        if self.world_size > 1:
            self._store.delete_key(f"post/{place}/{self.rank}")

    def lost(self, error: BaseException) -> bool:
        """Whether `error` only says that another rank has ended."""
        lost = self.world_size > 1 and isinstance(error, RuntimeError) and bool(_LOST.search(str(error)))
        self._failed |= lost
        return lost

    def report_failure(self, failure: dict[str, Any]) -> None:
        """Leaves this rank's failure for rank 0, which would see only a closed connection or a SIGTERM."""
        self._failed = True
        if self.rank:
            told = failure | {"message": f"on rank {self.rank}: {failure['message']}"}
            with contextlib.suppress(RuntimeError):
                self._store.compare_set("failure", "", json.dumps(told))

    def reported_failure(self) -> dict[str, Any] | None:
        """On rank 0, the first failure of another rank."""
        with contextlib.suppress(RuntimeError):
            if self.rank == 0 and self._store is not None and self._store.check(["failure"]):
                self._failed = True
                return dict(json.loads(self._store.get("failure")))
        return None

    def outlast_first(self) -> None:
        """Waits for rank 0 to leave: when one rank exits, torchrun and some clusters kill the rest."""
        if self.rank:
            import torch

            with contextlib.suppress(RuntimeError):  # Nothing is sent, so this ends when the connection does.
                self._group.recv([torch.zeros(1, device="cpu")], 0, 0).wait(_REPORT_TIME)

    def check_same(self, commands: list[list[str]]) -> None:
        for rank, command in enumerate(commands):
            if command != commands[0]:
                raise RunnerError(
                    f"The ranks of one run need one command, and ranks 0 and {rank} differ in: "
                    f"{' '.join(sorted(set(command) ^ set(commands[0]))) or 'its order'}\n"
                    "  To make each task a run of its own, set RANK=0 WORLD_SIZE=1 in its environment."
                )

    def most(self, place: str, *numbers: int) -> list[int]:
        """The largest of each number (at most six) over the ranks, which must all be at `place`."""
        if self.world_size == 1:
            return list(numbers)
        import torch
        import torch.distributed as dist

        place_id = zlib.crc32(place.encode())
        message = torch.tensor([place_id, -place_id, *numbers, *[0] * (6 - len(numbers))], device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, self._group)
        highest, lowest, *result = message.tolist()
        if highest != -lowest:
            raise MisuseError(
                f"Rank {self.rank} is at {place}, and another rank is somewhere else.\n"
                "  Call run.log and run.load_best, and enter and leave the run's loops, on all ranks,\n"
                "  not under `if run.rank == 0`."
            )
        return result[: len(numbers)]

    def begin_any(self, flags: bytearray) -> Callable[[], list[int]]:
        """Starts to find out which of `flags` any rank has set, and gives the function that waits for the answer."""
        import torch
        import torch.distributed as dist

        message = torch.frombuffer(bytearray(flags), dtype=torch.uint8)
        work = dist.all_reduce(message, dist.ReduceOp.MAX, self._group, async_op=True)

        def answer() -> list[int]:
            work.wait()
            return message.tolist()

        return answer

    def gather(self, place: str, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        if self.world_size == 1:
            return [value]
        return [pickle.loads(each) for each in self._exchange(place, pickle.dumps(value), everywhere=True)]

    def _exchange(self, place: str, content: bytes, everywhere: bool) -> list[bytes]:
        import torch

        (longest,) = self.most(place, len(content))
        padded = bytearray(len(content).to_bytes(8) + content).ljust(8 + longest, b"\0")
        own = torch.frombuffer(padded, dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.world_size if everywhere or self.rank == 0 else 0)]
        if everywhere:
            self._group.allgather([parts], [own]).wait()
        else:
            self._group.gather(parts, own, 0).wait()
        contents = (part.numpy().tobytes() for part in parts)
        return [each[8 : 8 + int.from_bytes(each[:8])] for each in contents]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's `value` on rank 0, and nothing on the others."""
        import torch

        content = io.BytesIO()
        torch.save(value, content)  # Plain pickle cannot read back every dtype, such as a generator's uint32.
        contents = self._exchange("a save", content.getvalue(), everywhere=False)
        return [torch.load(io.BytesIO(each), "cpu", weights_only=True) for each in contents]

    def hand_over(self, parcels: dict[int, Any]) -> dict[int, Any]:
        """Sends each value to the rank that is its key. Gives what came, by sender."""
        import torch
        import torch.distributed as dist

        contents = [pickle.dumps(parcels[rank]) if rank in parcels else b"" for rank in range(self.world_size)]
        sizes = torch.tensor(list(map(len, contents)), device="cpu")
        dist.all_to_all_single(coming := torch.empty_like(sizes), sizes, group=self._group)
        sent = torch.frombuffer(bytearray(b"".join(contents) + b"."), dtype=torch.uint8)[:-1]  # It cannot be empty.
        came = sent.new_empty(int(coming.sum()))
        dist.all_to_all_single(came, sent, coming.tolist(), sizes.tolist(), self._group)
        parts = enumerate(came.split(coming.tolist()))
        return {rank: pickle.loads(part.numpy().data) for rank, part in parts if len(part)}

    def all_come(self, place: str, visit: int, seconds: float) -> bool:
        """Whether every rank pays this visit in time. All that come get one answer, and nobody waits twice in vain."""
        store, key = self._store, f"{place}/{visit}"
        deadline = time.monotonic() + (0 if store.check([f"missed/{place}"]) else seconds)
        everyone = store.add(f"came/{key}", 1) == self.world_size
        while not (everyone or store.check([f"met/{key}"]) or time.monotonic() > deadline):
            time.sleep(0.005)
        if not (met := self.first_word(f"met/{key}", str(everyone)) == "True"):
            store.set(f"missed/{place}", "yes")
        return met

    def first_word(self, place: str, word: str) -> str:
        """What the first rank to get to `place` said there. Nobody waits."""
        return str(self._store.compare_set(place, "", word).decode())
