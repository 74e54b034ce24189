"""Hydra's config loader, for `python -m runner`. It also holds what it shares with that of `runner.main`."""

import contextlib
import logging
import shlex
from collections.abc import Iterator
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
from runner.config.overrides import apply, as_typed, check_type, parse
from runner.config.pieces import STOCK_TRAINER, TRAINER_GROUPS
from runner.config.template import as_written
from runner.errors import RunnerError
from runner.front_ends.source import OURS, PROJECT, SCHEME, add_sources
from runner.spelling import KEY, PROGRAM

log = logging.getLogger("runner")
OPTIONAL_GROUPS = (*TRAINER_GROUPS, "scheduler", "exp")
"""Bundled groups whose names are the user's own keys as long as no option of them is chosen."""
PLAIN_SWEEP = "hydra/sweeper=basic"
NO_GRID = "hydra.sweeper.params=null"


class Loader(ConfigLoaderImpl):
    adopted = False
    """Whether the config is a script's own."""

    def __init__(self, config_search_path: ConfigSearchPath, project: Path) -> None:
        add_sources(config_search_path, self.adopted)
        super().__init__(config_search_path)
        self.project = project
        self.sweep_copy: str | None = None
        """The copy of the project that a sweep's jobs run."""
        self._keys: set[str] = set()
        """Groups that stand back for a key of their name."""
        self._told: set[str] = set()

    def warn(self, message: str) -> None:
        """Hydra composes the config of one command several times."""
        if message not in self._told:
            self._told.add(message)
            log.warning("%s", message)

    def config_folders(self, config: DictConfig) -> list[Path]:
        """Those that a snapshot of the project would not take by itself."""
        return []

    def use_copy(self, sweep_copy: Path) -> None:
        """From here on, configs are read from a sweep's copy of the project."""
        self.sweep_copy = str(sweep_copy)
        for element in self.get_search_path().get_path():
            element.path = self._place_in_copy(element.provider, element.path, sweep_copy)
        self.repository.initialize_sources(self.get_search_path())

    def _place_in_copy(self, provider: str, path: str, sweep_copy: Path) -> str:
        return f"{SCHEME}://{sweep_copy / 'configs'}" if provider == PROJECT else path

    def ignores_launcher(self, message: str) -> None:
        raise RunnerError(message)

    def apply(self, overrides: list[str], config: DictConfig) -> None:
        self._apply(parse(overrides), config)

    def _read(self, override: Override, config: DictConfig) -> Override:
        """With its values as the keys of `config` ask for them."""
        typed = str(override.input_line)
        if (line := as_typed(typed, config)) != typed:
            (override,) = parse([line])
        if not self.adopted:
            check_type(override, config, typed)
        return override

    def _apply(self, overrides: list[Override], config: DictConfig) -> None:
        apply([self._read(each, config) for each in overrides], config)

    def _load(self, name: str | None, overrides: list[str], mode: RunMode, *flags: bool) -> DictConfig:
        with self._applying():
            try:
                return super().load_configuration(name, overrides, mode, *flags)
            except ConfigCompositionException:
                if PLAIN_SWEEP not in overrides:
                    raise
            # The files set up a search, and its settings fit no other sweeper.
            own = [each for each in overrides if key_of(each).startswith("hydra.sweeper.")]
            rest = [each for each in overrides if each not in (PLAIN_SWEEP, *own)]
            config = super().load_configuration(name, rest, mode, *flags)
        plain: Any = self.repository.load_config("hydra/sweeper/basic")
        config.hydra.sweeper = plain.config
        self.apply(own, config)
        return config

    @contextlib.contextmanager
    def _applying(self) -> Iterator[None]:
        """Hydra calls this method on its own class, so a subclass cannot override it."""
        usual = ConfigLoaderImpl._apply_overrides_to_config
        ConfigLoaderImpl._apply_overrides_to_config = self._apply  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            ConfigLoaderImpl._apply_overrides_to_config = staticmethod(usual)  # type: ignore[method-assign]

    def read_sweep(self, name: str | None, config: DictConfig) -> None:
        """A sweeper parses the values and spells them anew for each job, so text needs its quotes before that."""
        hydra, known = config.hydra, config
        given = as_written(hydra.overrides.task)
        choices = [each for each in given if self.is_group(key_of(each)) and not self.is_apart(each)]
        if (first := list(map(self._first_job, choices))) != choices:  # Their keys are not in a sweep's own config.
            known = self.compose(name, first, RunMode.MULTIRUN)

        def read(line: str) -> str:
            return line if self.is_group(key_of(line)) else str(self._read(parse([line])[0], known).input_line)

        hydra.overrides.task = list(map(read, given))
        sampler = OmegaConf.select(hydra, "sweeper.sampler")
        if isinstance(sampler, DictConfig) and "seed" in list(sampler) and sampler.seed is None:
            sampler.seed = 0  # Or repeating a search would leave its stopped trials behind, and train new ones.
        grid = OmegaConf.select(hydra, "sweeper.params")
        for key, value in as_written(grid).items() if isinstance(grid, DictConfig) else ():
            if isinstance(value, str) and "${" not in value:
                grid[key] = as_typed(f"{key}={value}", known).partition("=")[2]

    def _jobs(self, override: str) -> list[str]:
        """An override for each choice of one that sweeps."""
        (parsed,) = OverridesParser.create(self).parse_overrides([override])
        if not parsed.is_choice_sweep():
            return [override]
        return [f"{parsed.get_key_element()}={choice}" for choice in parsed.sweep_string_iterator()]

    def _first_job(self, override: str) -> str:
        return next(iter(self._jobs(override)), override)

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
            return self._load(name, overrides, mode, *flags)
        except ConfigCompositionException:
            given = parse(overrides)
            values = [each for each in given if not self.is_group(each.key_or_group) and not each.is_hydra_override()]
            if mode != RunMode.MULTIRUN or not any(each.is_sweep_override() for each in given if each not in values):
                raise
        config = self._load(name, [str(o.input_line) for o in given if o not in values], mode, *flags)
        for each in (each for each in values if not each.is_sweep_override()):
            with contextlib.suppress(ConfigCompositionException):  # Each job's own config is checked before any runs.
                self._apply([each], config)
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
            self._check_grids(config_name, overrides)
            self.read_sweep(config_name, config)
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
            choices = [self._first_job(each) for each in overrides if self.is_group(key_of(each))]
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

    def _check_grids(self, name: str | None, overrides: list[str]) -> None:
        """Hydra sets up its sweeper before it knows the option of a group that is swept."""
        swept = next((each for each in overrides if key_of(each) == "exp" and self._jobs(each) != [each]), None)
        if swept is None or NO_GRID in overrides:
            return
        others = [each for each in overrides if each != swept and not each.startswith("hydra.mode=")]
        groups, typed = [each for each in others if self.is_group(key_of(each))], set(map(key_of, others))

        def grid(*choice: str) -> dict[str, Any]:
            params = OmegaConf.select(self.compose(name, [*choice, *groups], RunMode.MULTIRUN), "hydra.sweeper.params")
            return {key: value for key, value in as_written(params).items() if key not in typed} if params else {}

        shared, choices = grid(swept), self._jobs(swept)
        if lost := [choice for choice in choices if grid(choice) not in ({}, shared)]:
            commands = "".join(f"    python {PROGRAM} -m {shlex.join([choice, *others])}\n" for choice in choices)
            raise RunnerError(
                f"{lost[0]} has a grid of its own, which Hydra leaves out of a sweep over experiments.\n"
                f"  Sweep them one by one:\n{commands}  To run them without their grids, add {NO_GRID}"
            )

    def _keep_hydra_out(self, config: DictConfig) -> None:
        hydra = config.hydra
        if hydra.run._get_node("dir")._value() != ".":
            self.warn(
                "hydra.run.dir has no effect, as Hydra's output folder is the run's. "
                f"Move runs with {KEY}directory.root."
            )
        if hydra.job.chdir:
            raise RunnerError(
                "hydra.job.chdir is true, but an experiment runs in the project's folder, where each run would\n"
                "overwrite the files of the last. Write into run.dir, or call os.chdir(run.dir) first.\n"
                "  Then remove the setting, or add hydra.job.chdir=false"
            )
        hydra.run.dir, hydra.job.chdir = ".", False


def _as_path(override: str) -> str:
    """Outside a sweep, where Hydra would refuse it, a path with commas is one value."""
    key, _, value = override.partition("=")
    if "/" in value and "," in value and "${" not in value and value[0] not in "'\"[{":
        return f"{key}={quote(value)}" if parse([override])[0].value_type == ValueType.SIMPLE_CHOICE_SWEEP else override
    return override
