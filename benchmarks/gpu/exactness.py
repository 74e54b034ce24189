"""The checks. Each gives its rows of the table, and the output of what has failed."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.rounds import write

ROOT = Path(__file__).parents[2]
# These experiments have no precision key, so their whole function runs under autocast.
MIXED = """
    import importlib, torch

    def main(run):
        torch.backends.mkldnn.enabled = run.cfg.module != "char_lm"  # It has no bfloat16 LSTM on many CPUs.
        # The cache would keep the first step's weights for as long as the block lasts.
        with torch.autocast(run.device.type, torch.bfloat16, cache_enabled=False):
            return importlib.import_module(f"experiments.{run.cfg.module}").main(run)
"""
ZOO = "entry: benchmarks.gpu.training:main\nprecision: bfloat16\ncompile: null\nonly: []\ncheckpoint: {every_steps: 2}"
OWN_LOOPS = {"foo": [], "gan": ["sample_every=2"]} | {name: ["eval_every=2", "width=16"] for name in ("char_lm", "gpt")}
if importlib.util.find_spec("gymnasium"):
    OWN_LOOPS["dqn"] = ["batch_size=2", "eval_every=2", "episodes=1"]


class Outcome(NamedTuple):
    verdict: str
    fault: str = ""


class Checks:
    def __init__(self, device: str, project: Path, seconds: float) -> None:
        self._device, self._project, self._deadline = device, project, time.monotonic() + seconds
        write(project, {"mixed.py": MIXED, "configs/exp/zoo.yaml": ZOO})

    def all(self) -> dict[str, Callable[[], Outcome]]:
        """The longest first."""
        zoo, verify = (functools.partial(functools.partial, each) for each in (self._zoo, self._verify))
        on_a_card = {
            "models, compiled": zoo("compile=default", "only=[ViT,segmentation,optical flow,mixture of experts]"),
            "models, in CUDA graphs": zoo("compile=reduce-overhead", "only=[GPT,segmentation]"),
            "models, autotuned": zoo("compile=max-autotune-no-cudagraphs", "only=[GPT]"),
            "graphs, batches, cards and NCCL": functools.partial(self._tests, "device/test_gpu.py", "-n4"),
            "compiled for changing shapes": functools.partial(self._tests, "state/test_compiled.py", "-kcard"),
            "attached trainers": functools.partial(self._tests, "adapters", "-kcuda or card", "-n2"),
            "saves beside training": functools.partial(self._tests, "checkpoint/test_gpu_saves.py"),
            "stand-ins against torch's kernels": functools.partial(self._tests, "kernels/test_stand_ins.py", "-kcuda"),
            "operations repeat or raise": functools.partial(self._tests, "kernels/test_repeats.py"),
            "models, float32": zoo("precision=float32"),
            "models, float16": zoo("precision=float16"),
        }
        return {
            **(on_a_card if self._device == "cuda" else {}),
            "models, bfloat16": zoo(),
            **{f"{name}, float32": verify(f"+exp={name}", *keys) for name, keys in OWN_LOOPS.items()},
            **{
                f"{name}, bfloat16": verify(f"+exp={name}", f"+module={name}", "entry=mixed:main", *keys)
                for name, keys in OWN_LOOPS.items()
            },
        }

    def _python(self, *arguments: str, folder: Path | None = None, **more: str) -> tuple[int, str]:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder or self._project,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | more,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=max(self._deadline - time.monotonic(), 1),
        )
        return done.returncode, done.stdout

    def _verify(self, *keys: str) -> Outcome:
        code, said = self._python("-m", "runner", "verify", *keys, f"device={self._device}", "--steps=2", "--inner=2")
        return Outcome("FAILED", said) if code else Outcome("exact")

    def _tests(self, file: str, *options: str) -> Outcome:
        code, said = self._python("-m", "pytest", "-q", "--tb=short", f"tests/{file}", *options, folder=ROOT)
        counts = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped)", said.strip().rpartition("\n")[2]))
        return Outcome(f"FAILED: {counts}", said) if code else Outcome(counts)

    def _zoo(self, *keys: str) -> Outcome:
        """Unstopped, against stopped by SIGTERM and then SIGKILL. Each of the two has its own compiler's cache."""

        def train(*attempts: tuple[int, dict[str, str]]) -> dict[str, str] | str:
            with tempfile.TemporaryDirectory() as root:
                command = "-m", "runner", "+exp=zoo", *keys, f"device={self._device}", f"directory.root={root}/runs"
                caches = {"TORCHINDUCTOR_CACHE_DIR": f"{root}/cache", "TRITON_CACHE_DIR": f"{root}/cache/triton"}
                for status, env in attempts:
                    code, said = self._python(*command, folder=None, TORCHINDUCTOR_COMPILE_THREADS="2", **caches, **env)
                    if code != status:
                        return said
                return dict(json.loads(next(Path(root).glob("runs/*/*/run.json")).read_text())["result"])

        with ThreadPoolExecutor(1) as beside:
            unstopped = beside.submit(train, (0, {}))
            second = train((143, {"AT_2": "SIGTERM"}), (-9, {"AT_6": "SIGKILL", "WORKERS": "2"}), (0, {}))
        first = unstopped.result()
        if isinstance(first, str) or isinstance(second, str):
            return Outcome("FAILED", str(first if isinstance(first, str) else second))
        if differing := ", ".join(name for name in first if first[name] != second[name]):
            return Outcome(f"FAILED: {differing}", "The weights of the stopped run differ from the unstopped one's.")
        return Outcome(f"exact, {len(first)} of {len(first)}")
