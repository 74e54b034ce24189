"""Hydra's config loader, for `runner.main`: the project's config as Hydra composes it, and the runner's beside it."""

import copy
import os
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict

from runner.config.arguments import key_of
from runner.config.keys import GROUPS, RUNNER_KEYS, SECTIONS, Config
from runner.config.overrides import parse
from runner.config.template import as_written
from runner.errors import RunnerError, closest
from runner.front_ends.loaders import Loader
from runner.front_ends.source import SETTINGS
from runner.spelling import KEY

HELD = "runner"
"""The key of Hydra's own node that carries `settings`, and as `hydra` what is put off until the run has a folder."""
SHARED_KEYS = ("monitor", "mode", "root", "mirror", "storage", "ignore", "assume")
"""Those that another option of the same group takes over."""
NO_LOGGING = {"root": None}
_PUT_OFF: Config = {"output_subdir": None, "job_logging": NO_LOGGING, "job.chdir": False, "callbacks": {}}
_CALLBACKS = {
    "freeze": {"_target_": "runner.sweep.freeze.Freeze"},
    "project": {"_target_": "runner.front_ends.script_job.ProjectCallbacks"},
}


def _first_part(override: str) -> str | None:
    """What follows `runner.` or `runner/` in an override."""
    key = key_of(override).partition("@")[0].replace("/", ".").split(".")
    return key[1] if key[0] == "runner" and len(key) > 1 else None


def _is_ours(node: Any) -> bool:
    """Whether a project's `runner` key is meant for us."""
    if not isinstance(node, dict) or not all(closest(str(key), RUNNER_KEYS, 0.8) for key in node):
        return False
    for key in node.keys() - set(RUNNER_KEYS):
        raise RunnerError(f"The runner has no key runner.{key}. Did you mean runner.{closest(str(key), RUNNER_KEYS)}?")
    return True


def select(config: DictConfig, key: str) -> Any:
    """One of the runner's keys, from a config as either loader gives it."""
    return OmegaConf.select(config, f"hydra.{HELD}.settings.{key}" if HELD in config.hydra else key)


class ScriptLoader(Loader):
    adopted = True

    def __init__(self, config_search_path: ConfigSearchPath, project: Path) -> None:
        super().__init__(config_search_path, project)
        self._defaults: dict[tuple[str, ...], Config] = {}

    def is_apart(self, override: str) -> bool:
        return _first_part(override) is not None

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        def project(without: list[str]) -> DictConfig:
            rest = [each for each in overrides if each not in without]
            return self.compose(config_name, rest, run_mode, from_shell, validate_sweep_overrides)

        if validate_sweep_overrides:
            self.validate_sweep_overrides_legal(parse(overrides), run_mode, from_shell)
        own = [each for each in overrides if self.is_apart(each)]
        launcher = [each for each in overrides if key_of(each).startswith("hydra.launcher.")]
        config = project(own + launcher)
        written = as_written(OmegaConf.masked_copy(config, [key for key in SECTIONS if key in list(config)]))
        home = next((key for key in reversed(SECTIONS) if _is_ours(written.get(key))), None)
        if isinstance(written.get("runner"), dict) and home != "runner":  # The project has that key for itself.
            typed, own = own, [each for each in own if _first_part(each) in set(RUNNER_KEYS) - written["runner"].keys()]
            config = project(own + launcher) if own != typed else config
        settings = self._settings(written[home] if home else {}, own)
        with flag_override(config, ["struct", "readonly"], [False, False]):
            if home:
                del config[home]
        hydra = config.hydra
        hydra.overrides.task = [each.input_line for each in parse(overrides) if not each.is_hydra_override()]
        hydra.overrides.hydra = [each.input_line for each in parse(overrides) if each.is_hydra_override()]
        self._take_over(config, settings, overrides)
        self.apply(launcher, config)
        if run_mode == RunMode.MULTIRUN and validate_sweep_overrides:
            self.read_sweep(config_name, config)
        return config

    def _settings(self, block: Config, overrides: list[str]) -> Config:
        """The defaults, under the project's `runner` block, under the command line."""
        single = [str(each.input_line) for each in parse(overrides) if not each.is_sweep_override()]
        groups = tuple(each.lstrip("+") for each in single if "/" in key_of(each))
        for key in map(key_of, single):
            if key.removeprefix("runner.") in GROUPS:
                raise RunnerError(f"{key} is a group. Choose its option with a slash: {key.replace('.', '/')}=NAME")
            if "/" in key and not self.is_group(key):
                raise RunnerError(f"The runner has no group {key}. Did you mean runner/{closest(key[7:], GROUPS, 0)}?")
        if groups not in self._defaults:
            self._defaults[groups] = as_written(self.compose(SETTINGS, list(groups), RunMode.RUN).runner)
        settings = copy.deepcopy(self._defaults[groups]) | {"entry": None, "seed": "???"}
        for key, node in block.items():
            is_option = isinstance(node, dict) and ("_target_" in node or key == "logger")
            if is_option and f"runner/{key}" in map(key_of, groups):
                node, is_option = {name: node[name] for name in SHARED_KEYS if name in node}, False
            if isinstance(node, dict) and isinstance(settings[key], dict) and (not is_option or key == "logger"):
                node = as_written(OmegaConf.merge(settings[key], node))
            settings[key] = node
        config = OmegaConf.create({"runner": settings})
        OmegaConf.set_struct(config, True)
        self.apply([each for each in single if "/" not in key_of(each)], config)
        return dict(as_written(config)["runner"])

    def _take_over(self, config: DictConfig, settings: Config, overrides: list[str]) -> None:
        """Hydra would write into its output folder before the run is known, and before it can be refused."""
        hydra, typed = config.hydra, set(map(key_of, overrides))
        if typed & {"hydra.run.dir", "hydra.sweep.subdir"} and "hydra.output_subdir" not in typed:
            self.warn(
                f"Hydra's output folder is the run's, so setting it has no effect. Move runs with {KEY}directory.root."
            )
        written = as_written(hydra)
        put_off = {key: written["job"]["chdir"] if key == "job.chdir" else written[key] for key in _PUT_OFF}
        with open_dict(hydra):
            hydra[HELD] = {"settings": settings, "hydra": put_off, "sweep_copy": self.sweep_copy}
            for key, value in (_PUT_OFF | {"callbacks": _CALLBACKS}).items():
                OmegaConf.update(hydra, key, value, merge=False)
            root = settings["directory"].get("root", "runs") if isinstance(settings["directory"], dict) else "runs"
            hydra.run.dir, hydra.sweep.subdir = ".", "."
            if "hydra.sweep.dir" not in typed:
                hydra.sweep.dir = f"{root}/.sweeps/${{now:%Y-%m-%d_%H-%M-%S}}"
            if hydra.runtime.choices.get("hydra/launcher") == "basic" and "hydra/launcher" not in typed:
                local: Any = self.repository.load_config("hydra/launcher/local")
                hydra.launcher = as_written(local.config)

    def config_folders(self, config: DictConfig) -> list[Path]:
        return config_folders(config, self.project)

    def _place_in_copy(self, provider: str, path: str, sweep_copy: Path) -> str:
        schema, _, rest = path.rpartition("://")
        folder = _source_folder({"provider": provider, "schema": schema or "file", "path": rest}, self.project)
        return f"file://{sweep_copy / folder}" if folder and (sweep_copy / folder).is_dir() else path

    def ignores_launcher(self, message: str) -> None:
        self.warn(message)  # As plain Hydra does.


def _source_folder(source: Any, root: Path) -> Path | None:
    """Where below `root` one of Hydra's config sources lies."""
    if source["provider"] in ("hydra", "schema") or source["schema"] not in ("file", "pkg"):
        return None
    path = Path(source["path"]).absolute() if source["schema"] == "file" else root.joinpath(*source["path"].split("."))
    path = Path(os.path.normpath(path))
    return path.relative_to(root) if path.is_relative_to(root) and path.is_dir() else None


def config_folders(config: DictConfig, root: Path) -> list[Path]:
    return [folder for source in config.hydra.runtime.config_sources if (folder := _source_folder(source, root))]
