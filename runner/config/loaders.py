"""Hydra's config loader, for `python -m runner`. It also holds what it shares with that of `runner.main`."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.arguments import key_of, quote
from runner.config.pieces import STOCK_TRAINER, TRAINER_GROUPS
from runner.config.source import OURS, add_sources

log = logging.getLogger("runner")
OPTIONAL_GROUPS = (*TRAINER_GROUPS, "scheduler", "exp")
"""Bundled groups whose names are the user's own keys as long as no option of them is chosen."""


def parse(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


class Loader(ConfigLoaderImpl):
    adopted = False

    def __init__(self, config_search_path: ConfigSearchPath, project: Path) -> None:
        add_sources(config_search_path, self.adopted)
        super().__init__(config_search_path)
        self.project = project
        self.frozen: str | None = None
        """The copy of the project that a sweep's jobs run."""
        self._keys: set[str] = set()
        """Groups that stand back for a key of their name."""
        self._told: set[str] = set()

    def warn(self, message: str) -> None:
        """Hydra composes the config of one command several times."""
        if message not in self._told:
            self._told.add(message)
            log.warning("%s", message)

    def apply(self, overrides: list[str], config: DictConfig) -> None:
        self._apply_overrides_to_config(parse(overrides), config)

    def is_apart(self, override: str) -> bool:
        """Whether an override may be for the runner's own keys, where those stand apart from the config."""
        return False

    def is_group(self, key: str) -> bool:
        return bool(self.repository.group_exists(key.partition("@")[0]))

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        exists = repository.group_exists
        repository.group_exists = lambda config_path: config_path not in self._keys and exists(config_path)  # type: ignore[method-assign]
        return parsed, repository

    def compose(self, name: str | None, overrides: list[str], mode: RunMode, *flags: bool) -> DictConfig:
        """As Hydra does. But a sweep's own config lacks the groups that are swept, so it may lack a job's keys."""
        try:
            return super().load_configuration(name, overrides, mode, *flags)
        except ConfigCompositionException:
            given = parse(overrides)
            values = [each for each in given if not self.is_group(each.key_or_group) and not each.is_hydra_override()]
            if mode != RunMode.MULTIRUN or not any(each.is_sweep_override() for each in given if each not in values):
                raise
        config = super().load_configuration(name, [str(o.input_line) for o in given if o not in values], mode, *flags)
        for each in (each for each in values if not each.is_sweep_override()):
            with contextlib.suppress(ConfigCompositionException):  # Each job's own config is checked before any runs.
                self._apply_overrides_to_config([each], config)
        config.hydra.overrides.task = [each.input_line for each in given if not each.is_hydra_override()]
        return config


class RootLoader(Loader):
    """The runner's keys stand at the root, beside the user's."""

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        self._keys = set()
        if run_mode == RunMode.RUN:
            overrides = [_as_path(each) for each in overrides]
        overrides = self._tell_keys_from_groups(config_name, overrides)
        config = self.compose(config_name, overrides, run_mode, from_shell, validate_sweep_overrides)
        if run_mode == RunMode.MULTIRUN and validate_sweep_overrides:
            self._warn_of_lost_grids(config_name, overrides, config)
        self._keep_hydra_out(config)
        return config

    def _is_only_bundled(self, group: str) -> bool:
        return not any(source.is_group(group) for source in self.get_sources() if source.provider != OURS)

    def _tell_keys_from_groups(self, name: str | None, overrides: list[str]) -> list[str]:
        """`exp=NAME` gets the + that it needs, and `model=resnet50` goes to the user's `model` key."""
        for group in reversed(OPTIONAL_GROUPS):
            typed = [each for each in overrides if key_of(each) == group]
            if not typed or typed[0].startswith("+exp=") or (group != "exp" and not self._is_only_bundled(group)):
                continue
            value = typed[0].partition("=")[2]
            if typed[0].startswith(f"+{group}=") and self.repository.config_exists(f"{group}/{value}"):
                continue
            choices = [_first_job(each) for each in overrides if self.is_group(key_of(each))]
            earlier = [each for each in choices if key_of(each) not in OPTIONAL_GROUPS or each.startswith("+exp=")]
            base = self.compose(name, earlier, RunMode.MULTIRUN)
            if group in base.hydra.runtime.choices:
                continue
            is_key = group in list(base) or (group != "exp" and base.get("entry") != STOCK_TRAINER)
            if is_key and self._is_only_bundled(group):
                self._keys.add(group)
            elif group == "exp":
                overrides = [f"+{each}" if each.startswith("exp=") else each for each in overrides]
        return overrides

    def _warn_of_lost_grids(self, name: str | None, overrides: list[str], config: DictConfig) -> None:
        """Hydra sets up its sweeper before it knows the option of a group that is swept."""
        given = parse(overrides)
        swept = next((each for each in given if each.key_or_group == "exp" and each.is_sweep_override()), None)
        if swept is None or swept.value_type not in (ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP):
            return
        others = [each for each in overrides if each != swept.input_line]
        for option in swept.sweep_string_iterator():
            choice = f"{swept.get_key_element()}={option}"
            own = self.compose(name, [choice, *(o for o in others if self.is_group(key_of(o)))], RunMode.MULTIRUN)
            grid = OmegaConf.select(own, "hydra.sweeper.params")
            if grid and grid != OmegaConf.select(config, "hydra.sweeper.params"):
                self.warn(
                    f"Experiment {option} has a grid of its own, which Hydra leaves out of a sweep over experiments.\n"
                    f"  For all of its jobs: python -m runner -m {choice}"
                )

    def _keep_hydra_out(self, config: DictConfig) -> None:
        hydra = config.hydra
        if hydra.run._get_node("dir")._value() != ".":
            self.warn(
                "hydra.run.dir has no effect, as Hydra's output folder is the run's. Move runs with directory.root."
            )
        if hydra.job.chdir:
            self.warn(
                "hydra.job.chdir has no effect: the experiment runs in the project's folder. Write into run.dir,\n"
                "  which lies below directory.root, or call os.chdir(run.dir)."
            )
        hydra.run.dir, hydra.job.chdir = ".", False


def _first_job(override: str) -> str:
    (parsed,) = parse([override])
    if parsed.value_type not in (ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP):
        return override
    return f"{parsed.get_key_element()}={next(parsed.sweep_string_iterator())}"


def _as_path(override: str) -> str:
    """Outside a sweep, where Hydra would refuse it, a path with commas is one value."""
    key, _, value = override.partition("=")
    if "/" in value and "," in value and "${" not in value and value[0] not in "'\"[{":
        return f"{key}={quote(value)}" if parse([override])[0].value_type == ValueType.SIMPLE_CHOICE_SWEEP else override
    return override
