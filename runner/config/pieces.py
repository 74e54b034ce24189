"""Checking a resolved config, and building the objects that it names."""

import inspect
import re
from functools import lru_cache, partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf

from runner.config.keys import GROUPS, LATER_KEYS, RUNNER_KEYS, Config, ours, section
from runner.config.resolving import NOW, RUN_DIR
from runner.config.sameness import Rules
from runner.config.template import literal
from runner.errors import RunnerError, closest, require_choice, require_integer, require_number, suggest
from runner.spelling import GROUP, KEY

STOCK_TRAINER = "runner.trainer:main"
TRAINER_GROUPS = ("model", "data", "optimizer")
TRAINER_KEYS: dict[str, Any] = {
    "epochs": 10,
    "batch_size": 64,
    "accumulate": 1,
    "microbatches": None,
    "fsdp": False,
    "clip_grad_norm": None,
    "precision": "float32",
    "compile": False,
    "patience": None,
    "init_weights": False,
    "loss": "cross_entropy",
}
_MEMBERS = {
    "directory": ["locate"],
    "snapshot": ["files"],
    "seeding": ["apply"],
    "device": ["acquire"],
    "loader": ["source"],
    "checkpoint": ["monitor", "mode", "keep_last", "keep_best", "grace_seconds", "due"],
    "checkpoint.storage": ["write", "read", "check", "delete"],
    "logger": ["open", "log", "close"],
}


def _spelt(key: str) -> str:
    """A node may be one of the runner's pieces, or the user's own."""
    return f"{KEY}{key}" if key.partition(".")[0] in RUNNER_KEYS else key


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return {"kw": inspect.Parameter("kw", inspect.Parameter.VAR_KEYWORD)}


_cached_parameters = lru_cache(maxsize=64)(_parameters)


def build(key: str, node: Any, /, *arguments: Any, **offers: Any) -> Any:
    """Calls a node's `_target_`. Each of `offers` is passed only if the target takes it and the node lacks it."""
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        raise RunnerError(
            f"{_spelt(key)} must be an option of its group, with a _target_, not {node!r}.\n"
            f"  Choose one with {GROUP}{key}=NAME, or with `- override /{key}: NAME` in the experiment's defaults list."
        )
    try:
        target = get_object(node["_target_"])
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        absent = isinstance(cause, ModuleNotFoundError) and f"{node['_target_']}.".startswith(f"{cause.name}.")
        if cause is not None and not absent:
            raise cause from None  # The user's module was found, and failed.
        raise RunnerError(
            f"{_spelt(key)}._target_ is {node['_target_']}, which does not exist. Check its spelling."
        ) from None
    parameters = _cached_parameters(target) if isinstance(target, type) else _parameters(target)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in node.keys() - parameters.keys():
            if not re.fullmatch(r"_\w+_", str(name)):
                raise RunnerError(
                    f"{_spelt(key)}.{name} is not a key of {node['_target_']}. {suggest(str(name), parameters)}"
                )
    offered = {name: value for name, value in offers.items() if name in parameters and name not in node}
    keys = {name: value for name, value in node.items() if name != "_target_"}
    try:
        # instantiate takes milliseconds, which add up over a sweep, and only nested targets need it.
        nested = re.search(r"'_\w+_':", repr(keys))
        make = instantiate(literal(node), _convert_="all", _partial_=True) if nested else partial(target, **keys)
    except InstantiationException as error:
        raise error.__cause__ or RunnerError(f"{_spelt(key)}: {error}") from None
    made = make(*arguments, **offered)
    for member in _MEMBERS.get(key) or _MEMBERS.get(key.partition(".")[0], []):
        if not hasattr(made, member):
            raise RunnerError(f"{_spelt(key)}: {node['_target_']} has no {member}, which this group needs.")
    return made


def build_node(node: DictConfig, /, *arguments: Any, **offers: Any) -> Any:
    """Calls the `_target_` of a config node with its keys, as plain lists and dicts, and with `arguments`.

    Each of `offers` is passed only if the target has a parameter of that name and the node does not set it.
    """
    if not isinstance(node, DictConfig):
        raise RunnerError(f"Expected an option of a config group, with a _target_, not {node!r}")
    return build(node._get_full_key(None) or "node", OmegaConf.to_container(node, resolve=True), *arguments, **offers)


def group_nodes(config: Config) -> dict[str, Any]:
    """The node of each piece but the loggers. A config from before `checkpoint.storage` has the default."""
    nodes = {group: config[group] for group in GROUPS if group != "logger"}
    if isinstance(nodes["directory"], dict):
        nodes["directory"] = {k: v for k, v in nodes["directory"].items() if k not in LATER_KEYS["directory"]}
    if isinstance(nodes["checkpoint"], dict):
        later = LATER_KEYS["checkpoint"]
        nodes["checkpoint"] = policy = {k: v for k, v in nodes["checkpoint"].items() if k not in later or v != later[k]}
        # A policy of the user's may have a `storage` key of its own, which the group's default would not replace.
        is_ours = isinstance(policy.get("storage"), dict)
        nodes["checkpoint.storage"] = policy.pop("storage") if is_ours else {"_target_": "runner.checkpoint.SingleFile"}
    return nodes


def logger_nodes(config: Config) -> dict[str, Any]:
    """Each logger is an entry of `logger`, so that a list of options merges. A lone `_target_` works too."""
    node = config.get("logger") or {}
    if not isinstance(node, dict):
        return {"logger": node}
    entries = {key: value for key, value in node.items() if isinstance(value, dict) and "_target_" in value}
    rest = {
        key: value for key, value in node.items() if key not in entries and (value is not None or "_target_" in node)
    }
    return {f"logger.{key}": value for key, value in entries.items()} | ({"logger": rest} if rest else {})


def check(whole: Config) -> None:
    """Everything that can be refused without importing torch or the user's code."""
    config = ours(whole)
    for key in RUNNER_KEYS:
        if key not in config and key != "logger":
            raise RunnerError(
                f"The config has no {key}. A config.yaml of your own must have `runner` in its defaults list."
            )
    if config["seed"] is not None:
        require_integer("seed", config["seed"], 0)
        if config["seed"] >= 2**63:
            raise RunnerError(f"seed must be below 2**63, not {config['seed']}")
    if section(whole) is None and not re.fullmatch(r"\w+(\.\w+)*:\w+", str(config["entry"])):
        raise RunnerError(f"entry must be module:function, as in experiments.foo:main, not {config['entry']!r}")
    if config["code"] is not None:
        require_choice(f"{KEY}code", config["code"], ("saved", "current"))
    diagnostics = config["diagnostics"]
    if not isinstance(diagnostics, dict) or diagnostics.keys() - LATER_KEYS["diagnostics"].keys() != {
        "enabled",
        "interval",
    }:
        raise RunnerError(
            f"{KEY}diagnostics has the keys enabled, interval, on_nan and hang_seconds, and cannot be {diagnostics!r}"
        )
    require_choice(f"{KEY}diagnostics.on_nan", diagnostics.get("on_nan", "warn"), ("warn", "stop"))
    if diagnostics.get("hang_seconds") is not None:
        require_number(f"{KEY}diagnostics.hang_seconds", diagnostics["hang_seconds"], 1)
    require_number(f"{KEY}diagnostics.interval", diagnostics["interval"], 0.01)
    for key, value in (("overwrite", config["overwrite"]), ("diagnostics.enabled", diagnostics["enabled"])):
        _require_switch(key, value)
    if RUN_DIR in repr(config["directory"]):
        raise RunnerError("directory cannot use ${run_dir:}, since it decides what that is.")
    if NOW in repr(config["directory"]):
        raise RunnerError(
            f"directory cannot use ${{now:}}, or no run would be found again. Try {GROUP}directory=timestamped."
        )
    _check_rules(Rules.of(config["directory"]), whole)
    for key, node in (group_nodes(config) | logger_nodes(config)).items():
        if not isinstance(node, dict) or str(node.get("_target_", "runner.")).startswith("runner."):
            build(key, node)
    for key, value in config.items():
        group = closest(str(key), GROUPS, 0.8) if key not in RUNNER_KEYS and isinstance(value, dict) else None
        if group and value and value.keys() <= (config.get(group) or {}).keys():
            raise RunnerError(f"The config has {key} with the keys of {group}. Did you mean {group}?")


def _check_rules(rules: Rules, config: Config) -> None:
    for key in rules.ignore:
        if key in ("seed", "entry", "*") or key == section(config):
            raise RunnerError(f"{KEY}directory.ignore cannot hold {key}: runs that differ in it would pass for one.")


def _require_switch(key: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise RunnerError(f"{_spelt(key)} must be true or false, not {value!r}")


def check_trainer(config: Config, template: Config) -> None:
    for key in config.keys() - {*RUNNER_KEYS, *TRAINER_KEYS, *TRAINER_GROUPS, "scheduler"}:
        match = closest(str(key), [*TRAINER_KEYS, *TRAINER_GROUPS, "scheduler", "entry", "seed"], 0.75)
        if match and f"{{{key}" not in repr(template):
            raise RunnerError(f"The stock trainer has no key {key}. Did you mean {match}?")
    missing = [group for group in TRAINER_GROUPS if config.get(group) is None]
    if missing:
        raise RunnerError(
            f"With no entry the stock trainer runs, and it needs {', '.join(missing)}.\n"
            "  Choose an experiment with +exp=NAME (try +exp=foo, or see --help). In its file, set\n"
            "  `entry: experiments.NAME:main`, or take /model, /data and /optimizer in the defaults list."
        )
    values = TRAINER_KEYS | config
    for key in ("epochs", "batch_size", "accumulate", "patience", "microbatches"):
        if values[key] is not None or TRAINER_KEYS[key] is not None:
            require_integer(key, values[key], 1)
    if values["microbatches"] and (values["accumulate"] > 1 or values["fsdp"]):
        raise RunnerError("microbatches takes the place of accumulate, and does not go with fsdp. Give one of them.")
    if values["clip_grad_norm"] is not None:
        require_number("clip_grad_norm", values["clip_grad_norm"], 0)
    require_choice("precision", values["precision"], ("float32", "bfloat16", "float16"))
    for key in ("compile", "init_weights", "fsdp"):
        _require_switch(key, values[key])
    require_choice("loss", values["loss"], ("cross_entropy", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits"))
    monitor = config["checkpoint"].get("monitor")
    if monitor is not None:
        require_choice(f"{KEY}checkpoint.monitor", monitor, ("val_loss", "val_acc", "loss", "acc"))
    elif values["patience"] is not None:
        raise RunnerError(f"patience needs a metric to watch. Set {KEY}checkpoint.monitor, as in val_loss.")
