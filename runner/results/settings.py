"""What tells runs apart, in the user's words: `model=cnn`, and not each key that the choice brings with it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from runner.config.keys import SECTIONS, leaves
from runner.errors import RunnerError, suggest
from runner.results.stored_run import StoredRun
from runner.results.tables import differing, fingerprint, printable, spell
from runner.results.typed import STORED_AS_TARGET, Typed, template

_NO_EFFECT = ("directory", "snapshot", "device", "logger", "checkpoint", "seeding", "loader", "hydra")
"""The runner's groups, which set none of the user's keys."""


def is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(f"{section}.")


def telling_keys(named: Iterable[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """The parameters that differ, unless the experiment's name already says so."""
    by_name: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for name, params in named:
        by_name[name].append(params)
    keys = [key for each in by_name.values() for key in differing(each)]
    firsts = [each[0] for each in by_name.values()]
    keys += [
        key
        for key in differing(firsts)
        if not key.endswith("entry") and differing([{key: first[key]} for first in firsts if key in first])
    ]
    return sorted(dict.fromkeys(keys), key=lambda key: key == "seed")


def _decides(causes: Iterable[Any], effects: Iterable[Any]) -> bool:
    """Whether equal causes always come with equal effects."""
    seen: dict[Any, Any] = {}
    return all(seen.setdefault(cause, effect) == effect for cause, effect in zip(causes, effects, strict=True))


class Settings:
    """A key is left out only if nobody typed it, the config says where it comes from, and the runs bear that out."""

    def __init__(self, runs: Sequence[StoredRun], params: Sequence[Mapping[str, Any]] | None = None) -> None:
        """`params` stand for the runs' own, when some are averaged over."""
        self._runs, self._params = runs, [run.params for run in runs] if params is None else params
        self._templates: dict[StoredRun, dict[str, Any]] = {}
        self.differing = telling_keys(zip((run.name for run in runs), self._params, strict=True))

    @cached_property
    def _typed(self) -> list[Typed]:
        return [Typed(run) for run in self._runs]

    @cached_property
    def _typed_keys(self) -> set[str]:
        typed = set().union(*(each.keys for each in self._typed))
        return {key for key in self.differing if any(is_within(key, each) for each in typed)}

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(group for each in self._typed for group in each.options))

    def _column(self, key: str) -> list[str | None]:
        return [fingerprint(each[key]) if key in each else None for each in self._params]

    def _references(self, run: StoredRun, key: str) -> list[str]:
        """The words inside the interpolations that gave the key its value."""
        import yaml

        if run not in self._templates:
            try:
                tree = yaml.load(template(run), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            except (yaml.YAMLError, ValueError, RunnerError):
                tree = None
            self._templates[run] = dict(leaves(tree))
        written = self._templates[run]
        text = str(next((value for name, value in written.items() if is_within(key, name)), ""))
        return re.findall(r"\w[\w.]*", text[text.index("${") :]) if "${" in text else []

    def computed_from(self, sources: Collection[str]) -> set[str]:
        """The keys that the config works out from any of `sources`, as `lr: ${lr}` does."""
        references = {}
        for key in (key for key in self.differing if key not in self._typed_keys):
            kinds = zip(self._runs, self._params, self._typed, strict=True)
            samples = {(run.name, *typed.options.items()): run for run, params, typed in kinds if key in params}
            if self._references(next(iter(samples.values())), key):
                references[key] = [self._references(run, key) for run in samples.values()]
        found: set[str] = set()

        def is_source(word: str, key: str) -> bool:
            return any(
                each != key and (is_within(each, word) or each.endswith(f".{word}")) for each in {*sources, *found}
            )

        for _ in references:  # As often as a chain can be long.
            found |= {key for key, each in references.items() if all(any(is_source(w, key) for w in ws) for ws in each)}
        if not found:
            return found
        names = [run.name for run in self._runs]
        causes = list(zip(names, *(self._column(key) for key in self.differing if key not in found), strict=True))
        return {key for key in found if _decides(causes, self._column(key))}

    @cached_property
    def _computed(self) -> set[str]:
        return self.computed_from(self.differing)

    def options(self, group: str) -> list[str | None]:
        """Each run's option. Where an older record does not say, it is that of a run with the same keys."""
        known = [each.options.get(group) for each in self._typed]
        if None not in known:
            return known
        loose = self._typed_keys | self._computed
        contents = [
            tuple(
                (key, fingerprint(value)) for key, value in each.items() if is_within(key, group) and key not in loose
            )
            for each in self._params
        ]
        by_content = {content: option for content, option in zip(contents, known, strict=True) if option and content}

        def guess(content: Any, typed: Typed, params: Mapping[str, Any]) -> str | None:
            if not content and not any(is_within(key, group) for key in params):
                return "(default)" if group in STORED_AS_TARGET else None
            return by_content.get(content, "(default)" if typed.complete else "(unknown)")

        clues = zip(contents, self._typed, self._params, strict=True)
        return [option or guess(*each) for option, each in zip(known, clues, strict=True)]

    def _is_global(self, group: str, options: Sequence[str | None]) -> bool:
        """Whether the group varies within an experiment and has no keys of its own, as under `@package _global_`."""
        return not (
            group.partition(".")[0] in _NO_EFFECT
            or _decides((run.name for run in self._runs), options)
            or any(is_within(key, group) for each in self._params for key in each)
        )

    @cached_property
    def _exps(self) -> list[str | None]:
        return [str(run.record.exp or "") or None for run in self._runs]

    def _follows_exp(self, key: str) -> bool:
        return all(self._exps) and key not in self._typed_keys and _decides(self._exps, self._column(key))

    @cached_property
    def columns(self) -> dict[str, list[str | None]]:
        """Each run's settings as text, by column: the groups, and then the keys."""
        options = {group: self.options(group) for group in self.groups} if self.differing else {}
        options = {group: each for group, each in options.items() if len(set(each)) > 1}
        everywhere = [group for group, each in options.items() if self._is_global(group, each)]
        shown, keys = set(), []
        for key in (key for key in self.differing if key not in self._computed and not self._follows_exp(key)):
            owners = [group for group in options if is_within(key, group)]
            shown.update(owners)
            owners += everywhere
            causes = zip(*(options[group] for group in owners), strict=True)
            if owners and key not in self._typed_keys and _decides(causes, self._column(key)):
                shown.update(owners)
            elif key not in owners:
                keys.append(key)
        columns = {group: each for group, each in options.items() if group in shown}
        if all(self._exps) and not _decides((run.name for run in self._runs), self._exps):
            columns = {"exp": self._exps} | columns
        return columns | {key: [spell(each[key]) if key in each else None for each in self._params] for key in keys}

    def labels(self, without: Collection[str] = ()) -> list[str]:
        """For each run, its settings as they would be typed."""
        columns = {key: column for key, column in self.columns.items() if key not in without}
        return [
            " ".join(f"{key}={column[index]}" for key, column in columns.items() if column[index] is not None)
            for index in range(len(self._runs))
        ]


def _inside(known: Iterable[str], name: str) -> set[str]:
    return {key for key in known if is_within(key, name) or is_within(key, name.replace("/", "."))}


def check_averaged(runs: Sequence[StoredRun], over: Sequence[str]) -> None:
    known = {key for run in runs for key in run.params} if over else set()
    for name in (name for name in over if runs and not _inside(known, name)):
        names = known | {key.partition(".")[0] for key in known}
        raise RunnerError(printable(f"--over {name}: no run has that key. {suggest(name, names)}"))


def averaged_keys(runs: Sequence[StoredRun], over: Sequence[str] | None) -> set[str]:
    """The parameters that `--over` names, those inside them, and those that the config works out from them."""
    known = {key for run in runs for key in run.params}
    keys = {
        key
        for name in over or ["seed"]
        for each in (name, *(f"{s}.{name}" for s in SECTIONS if name == "seed"))
        for key in _inside(known, each)
    }
    return keys | Settings(runs).computed_from(keys)
