"""Writes down what its function is given, under `hydra.main` or `runner.main` as `UNDER` says."""

import importlib
import json
import os
import uuid
from pathlib import Path

import hydra
import shapes.schema  # noqa: F401
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)


@importlib.import_module(os.environ["UNDER"]).main("../conf", "train", "1.3")
def main(cfg):
    job = HydraConfig.get()
    output = Path(job.runtime.output_dir)
    seen = {
        "written": OmegaConf.to_yaml(cfg),
        "types": [OmegaConf.get_type(node).__name__ for node in (cfg, cfg.optimizer)],
        "flags": [OmegaConf.is_struct(cfg), OmegaConf.is_readonly(cfg)],
        "values": [cfg.width, cfg.owner, cfg.paths.data, hydra.utils.to_absolute_path("x"), str(cfg.optimizer.kind)],
        "folders": [Path(cfg.paths.plots) == output / "plots", Path.cwd() == output],
        "files": [(output / name).exists() for name in (".hydra/config.yaml", f"{job.job.name}.log")],
        "job": [job.job.name, job.job.get("num"), job.job.override_dirname, job.job.config_name, job.mode.name],
        "overrides": list(job.overrides.task),
        "choices": {key: value for key, value in job.runtime.choices.items() if key != "hydra/launcher"},
        "set": os.environ.get("SET"),
    }
    Path(os.environ["SEEN"], uuid.uuid4().hex).write_text(json.dumps(seen))
    return cfg.optimizer.lr


if __name__ == "__main__":
    main()
    print("after main")
