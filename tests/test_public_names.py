"""The names that users may rely on. Every other is private."""

import importlib
import re

import pytest
from project import ROOT

PUBLIC = {
    "runner": "Histogram Image Run RunnerError attach build find_runs load_run main",
    "runner.checkpoint": "BestAndLatest Checkpoints DamagedError Latest Nothing SingleFile Storage",
    "runner.datasets": "digits fashion_mnist hold_out read_text",
    "runner.device": "Auto Cpu Cuda Device Mps available_cpus parse_device reserve_gpu usable_gpu_count",
    "runner.diagnostics": """MemoryMonitor compact_repr count_parameters debugger_active format_bytes format_number
        gpu_memory is_oom learning_rates live_tensors process_memory serialized_size warn_once""",
    "runner.directory": "Directory Hashed Named Timestamped",
    "runner.loader": "BatchSource Loaders Plain Seeded SharedList seeded_loader",
    "runner.logger": "Console Logger RunInfo",
    "runner.logger.mlflow": "MLflow",
    "runner.logger.tensorboard": "TensorBoard",
    "runner.logger.wandb": "WandB",
    "runner.models": "cnn init_weights mlp",
    "runner.seeding": "Exact Fast Seeding Warn seed_everything",
    "runner.snapshot": "Nothing Project Script Snapshot",
    "runner.tensors": "detach map_tensors nbytes to_cpu to_device to_numpy",
    "runner.trainer": "main",
}
NAMES = {f"{module}.{name}" for module, names in PUBLIC.items() for name in names.split()}
PAGES = [ROOT / "README.md", *(page for page in ROOT.glob("docs/**/*.md") if page.name != "contributing.md")]
OPTIONS = [file for file in ROOT.glob("configs/*/**/*.yaml") if "hydra" not in file.relative_to(ROOT).parts]
SHOWN = "\n".join(file.read_text() for file in (*PAGES, *OPTIONS, *ROOT.glob("experiments/*.py")))


@pytest.mark.parametrize("module", PUBLIC)
def test_a_module_exports_the_names_that_the_manual_shows(module):
    names, imported = PUBLIC[module].split(), importlib.import_module(module)
    assert sorted(imported.__all__) == sorted(names)
    assert [name for name in names if not hasattr(imported, name) or not re.search(rf"\b{name}\b", SHOWN)] == []


def test_the_manual_shows_no_other_name():
    imports = re.findall(r"from (runner[\w.]*) import (\w+(?:, \w+)*)", SHOWN)
    shown = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    shown |= {*re.findall(r"_target_: (runner\.[\w.]+)", SHOWN), *re.findall(r"\brunner(?:\.\w+)*\.[A-Z]\w+", SHOWN)}
    assert shown - NAMES == set()


def test_no_other_module_exports_any():
    files = (file for file in ROOT.glob("runner/**/*.py") if "\n__all__ = " in file.read_text())
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files}
    assert modules == PUBLIC.keys()
