"""Hydra composes a config to read its `hydra.mode`, and again to run it. That is most of what a short command costs."""

import contextlib
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig


class ComposedOnce(Hydra):
    """Composes for a single run at once, and keeps that config unless it turns out to be a sweep's."""

    _config: DictConfig | None = None

    def get_mode(self, config_name: str | None, overrides: list[str]) -> Any:
        with contextlib.suppress(Exception):  # The overrides may be a sweep's. Any other error comes again.
            self._config = self.compose_config(config_name, overrides, RunMode.RUN)
            return self._config.hydra.mode
        return super().get_mode(config_name, overrides)

    def run(self, config_name: str | None, task_function: Any, overrides: list[str], *more: Any) -> Any:
        if (config := self._config) is not None:
            if config.hydra.mode is None:
                config.hydra.overrides.hydra.append(overrides[-1])  # Hydra has added the mode.

            def composed(**_: Any) -> DictConfig:
                del self.config_loader.load_configuration
                return config

            self.config_loader.load_configuration = composed  # type: ignore[method-assign, assignment]
        return super().run(config_name, task_function, overrides, *more)
