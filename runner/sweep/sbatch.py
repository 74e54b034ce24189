"""Hands calls to Slurm through submitit, in arrays that the cluster accepts."""

import math
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

from runner.errors import RunnerError


def check_programs() -> None:
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scontrol"))):
        raise RunnerError(
            "hydra/launcher=slurm needs sbatch, srun, squeue and scontrol on PATH. Run it on a login node."
        )


def _longest_array(wanted: int) -> int:
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout if wanted > 1 else ""
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|\bmax_array_tasks=)(\d+)", config, re.MULTILINE)
    return max(min([wanted, *map(int, limits)]), 1)


def submit(
    function: Callable[..., Any], keys: dict[str, Any], calls: Sequence[tuple[Any, ...]], after: str | None
) -> Iterator[Any]:
    """Gives submitit's job for each call. `keys` are the launcher's, and `after` is a job to wait for."""
    import submitit

    options, size = dict(keys), _longest_array(len(calls))
    folder, timeouts = options.pop("submitit_folder"), options.pop("max_num_timeout")
    if len(calls) > size and options["array_parallelism"] < len(calls):  # The limit is for all arrays together.
        options["array_parallelism"] = max(options["array_parallelism"] // math.ceil(len(calls) / size), 1)
    if after:
        options["additional_parameters"] = more = dict(options["additional_parameters"])
        more["dependency"] = ",".join(filter(None, [more.get("dependency"), f"afterany:{after}"]))
    executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_max_num_timeout=timeouts)
    common = BaseQueueConf.__dataclass_fields__
    try:
        executor.update_parameters(**{key if key in common else f"slurm_{key}": options[key] for key in options})
        for start in range(0, len(calls), size):
            yield from executor.map_array(function, *zip(*calls[start : start + size], strict=True))
    except (NameError, ValueError) as error:  # submitit's names for a parameter that it does not know.
        raise RunnerError(f"hydra.launcher: {error}") from None
    except submitit.core.utils.UncompletedJobError as error:
        raise RunnerError(
            f"Slurm refused the jobs: {str(error).strip()}\n"
            "  Check the hydra.launcher keys. Repeating the command submits only what is not queued yet."
        ) from None
