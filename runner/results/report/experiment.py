"""One experiment's part of the page: its ranking, and the charts that are worth drawing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.sameness import spelt
from runner.directory.replacing import standing
from runner.directory.seals import seal_of_bytes
from runner.results import listing
from runner.results.ranking import Ranking, count, grouped
from runner.results.report.histories import RESOURCES, Curves, History
from runner.results.report.media import Track
from runner.results.report.packing import StringTable
from runner.results.report.parameters import Scored, parameter_charts
from runner.results.report.search import search_part
from runner.results.report.tables import ranking_table, runs_table
from runner.results.scores import monitor_of
from runner.results.settings import Settings, is_within
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

MOST_CHARTS = 24


def _joined(*words: str | None) -> str:
    return printable(" ".join(filter(None, words)))


def _interest(run: StoredRun) -> tuple[bool, int]:
    """Running runs come first, and of a search's paused trials those that have come furthest."""
    return run.status != "running", -len(run.record.rungs) * (run.status == "paused")


class Experiment:
    """A series is what one colour stands for: a group of finished runs, or one unfinished run."""

    def __init__(self, key: str, runs: Sequence[StoredRun], ranking: Ranking, top: int) -> None:
        self.key, self.runs, self.ranking = printable(key), runs, ranking
        named = len({run.name for run in runs}) > 1
        self.title = printable(key if named else runs[0].name)
        own = {run.dir: run for run in runs}  # A ranking may hold copies, with today's rules applied.
        self.series = [[own[run.dir] for run in group.runs] for group in ranking.groups]
        ranked = {run for members in self.series for run in members}
        rest = [run for run in runs if run not in ranked and run.has_begun]
        self.series += grouped((run for run in rest if run.status == "finished"), ranking.over)
        self.series += [[run] for run in sorted(rest, key=_interest) if run.status != "finished"]
        running = [index for index, (first, *_) in enumerate(self.series) if first.status == "running"]
        self.drawn = {index: self.series[index] for index in (*range(min(top, len(self.series))), *running[:top])}
        self.histories: dict[int, History] = {}
        """For each drawn series, once they are read."""

        settings = Settings(runs)
        averaged = (key for key in settings.columns if any(is_within(each, key) for each in ranking.over))
        self._over = {key: settings.columns[key] for key in averaged if key not in ranking.settings.columns}
        self._place = {run: place for place, run in enumerate(runs)}
        self.labels = {run: _joined(run.name * named, each) for run, each in zip(runs, settings.labels(), strict=True)}
        self._shared = self._shared_settings(settings)
        group_labels = [
            _joined(label, *(f"{key}={column[index]}" for key, column in self._shared.items()))
            for index, label in enumerate(ranking.settings.labels())
        ]
        self.series_labels = [
            _joined(
                group.runs[0].name * named,
                label,
                *(f"{kind} {version}" for kind, version in group.versions.items() if version),
                group.origin and f"from {group.origin}",
            )
            or self.title
            for group, label in zip(ranking.groups, group_labels, strict=True)
        ]
        others = settings.labels(without=self._over)
        for first, *more in self.series[len(ranking.groups) :]:
            label = _joined(first.name * named, others[self._place[first]]) if more else self.labels[first]
            state = "not ranked" if first.status == "finished" else first.status
            self.series_labels.append(f"{state}: {label or self.title}")

    def _shared_settings(self, settings: Settings) -> dict[str, list[str | None]]:
        """Those in which the ranked groups agree and other runs do not, as a search's only winner has."""
        ranked, shown = self.series[: len(self.ranking.groups)], {*self._over, *self.ranking.settings.columns}
        values = {
            key: {own[self._place[run]] for runs in ranked for run in runs} for key, own in settings.columns.items()
        }
        return {
            key: [*own] * len(ranked)
            for key, own in values.items()
            if len(own) == 1 and own != {None} and key not in shown
        }

    @property
    def scores(self) -> set[str]:
        """The logged names that its runs are judged by."""
        names = {monitor_of(run)[0] for run in self.runs}
        names |= {group.metric.rpartition(" ")[2].removeprefix("result.") for group in self.ranking.groups}
        return {name for name in names if name}

    @cached_property
    def _usual_unit(self) -> str:
        units = Counter(run.record.unit for run in self.runs if run.record.step and run.record.unit)
        return units.most_common(1)[0][0] if units else "step"

    def unit_of(self, index: int) -> str:
        """A run that was killed before it recorded a step may not have known yet what its steps count."""
        record = self.series[index][0].record
        return record.unit if record.unit and record.step else self._usual_unit

    def _variant(self, run: StoredRun) -> str:
        """What tells a run from the others of its group, such as `seed=1`."""
        values = {key: column[self._place[run]] for key, column in self._over.items()}
        return _joined(*(f"{key}={value}" for key, value in values.items() if value is not None))

    def _charts(
        self, titles: Mapping[str, str], kind: str, curves: list[Curves], x: str | None = None
    ) -> list[dict[str, Any]]:
        """Each line is the index of its series, and of its curves, which are added to `curves`."""
        charts = []
        for name, title in titles.items():
            by_unit = defaultdict(list)
            for index, history in self.histories.items():
                if found := getattr(history, kind).get(name):
                    by_unit[x or self.unit_of(index)].append((index, len(curves)))
                    curves.append(found)
            about = {"title": printable(title), "bySteps": x in (None, "step")}
            charts += [about | {"unit": printable(unit), "lines": each} for unit, each in by_unit.items()]
        return charts

    def _learning(self, asked: Collection[str], x: str | None, curves: list[Curves]) -> dict[str, Any]:
        histories, scores = list(self.histories.values()), self.scores
        read = dict.fromkeys(name for history in histories for name in history.metrics)
        counters = [
            name
            for name in read
            if name not in scores and all(name in each.counters for each in histories if name in each.metrics)
        ]

        def place(name: str) -> tuple[bool, bool]:
            once = all(len(each.metrics[name].mean.first) == 1 for each in histories if name in each.metrics)
            return once and name not in scores, name not in scores

        chosen = sorted((name for name in read if name not in counters), key=place)
        chosen = [name for name in asked if name in read] if asked else chosen[:MOST_CHARTS]
        notes = []
        if counters and not asked:
            notes.append(f"Counters are not drawn: {printable(', '.join(counters))}.")
        if not asked and (more := len({name for each in histories for name in each.names} - {*chosen, *counters})):
            notes.append(f"{count(more, 'more metric')} can be drawn with --curve NAME.")
        if len(self.series) > len(self.drawn):
            notes.append(f"Only {len(self.drawn)} of {len(self.series)} groups are drawn; --top sets how many.")
        return {"notes": notes, "charts": self._charts({name: name for name in chosen}, "metrics", curves, x)}

    def _parameters(self) -> dict[str, Any]:
        groups, charts = self.ranking.groups, []
        for metric in dict.fromkeys(group.metric for group in groups):
            own = ((index, group) for index, group in enumerate(groups) if group.metric == metric)
            scored = {index: Scored(index, group.values, group.summary["mean"]) for index, group in own}
            charts += parameter_charts(metric, scored, self.ranking.settings.columns)
        notes = [f"Only {MOST_CHARTS} of {len(charts)} parameters are drawn; narrow the runs with --where."]
        return {"notes": notes if len(charts) > MOST_CHARTS else [], "charts": charts[:MOST_CHARTS]}

    @cached_property
    def _tracks(self) -> dict[tuple[str, str], dict[StoredRun, Track]]:
        """By name and kind."""
        found: dict[tuple[str, str], dict[StoredRun, Track]] = defaultdict(dict)
        for index, history in self.histories.items():
            for run, media in zip(self.series[index], history.media, strict=True):
                for name, logged in media.items():
                    kind = logged[-1][1].kind
                    found[name, kind][run] = Track(standing(run.dir), [each for each in logged if each[1].kind == kind])
        return found

    def tracks_to_show(self) -> list[Track]:
        return [track for by_run in list(self._tracks.values())[:MOST_CHARTS] for track in by_run.values()]

    def _media(self, numbers: Mapping[StoredRun, int], strings: StringTable) -> dict[str, Any]:
        charts: list[dict[str, Any]] = []
        for (name, kind), by_run in self._tracks.items():
            frames = {
                numbers[run]: [(float(track.logged[n][0]), strings.add(track.frames[n])) for n in sorted(track.frames)]
                for run, track in by_run.items()
                if track.frames
            }
            unit = printable(str(next(iter(by_run)).record.unit or "step"))
            charts += [{"title": printable(name), "kind": kind, "unit": unit, "frames": frames}] if frames else []
        logged = sum(len(track.logged) for each in self._tracks.values() for track in each.values())
        held = sum(len(frames) for chart in charts for frames in chart["frames"].values())
        note = f"The page holds {held:,} of the {logged:,} that were logged. See each run's media folder for the rest."
        return {"notes": [note] if held < logged else [], "charts": charts}

    def charts(self, asked: Collection[str], x: str | None, curves: list[Curves]) -> dict[str, Any]:
        resources = self._charts({name: title for name, (title, _) in RESOURCES.items()}, "resources", curves)
        return {"learning": self._learning(asked, x, curves), "resources": {"notes": [], "charts": resources}}

    def data(self, numbers: Mapping[StoredRun, int], sizes: Mapping[Path, int], strings: StringTable) -> dict[str, Any]:
        """All but its `charts`. `numbers` are the runs' places in the page's list of runs."""
        groups, runs = self.ranking.groups, self.runs
        series: list[dict[str, Any]] = [
            {"label": label, "runs": [numbers[run] for run in members], "variants": list(map(self._variant, members))}
            | {"status": "finished" if index < len(groups) else printable(members[0].status)}
            for index, (label, members) in enumerate(zip(self.series_labels, self.series, strict=True))
        ]
        for each, group in zip(series, groups, strict=False):
            same = [group.runs[0].name, group.params, group.origin, group.versions, group.metric]
            each |= {"key": seal_of_bytes(spelt(same).encode(errors="replace"))}
            each |= {"values": group.values, "mean": group.summary["mean"]}
            marks = ((listing.inexact, listing.INEXACT_MARK), (listing.has_diverged, listing.NONFINITE_MARK))
            each["marks"] = "".join(mark for applies, mark in marks if any(map(applies, group.runs)))
        for index, history in self.histories.items():
            series[index]["drawn"] = bool(history.metrics or history.resources or any(history.media))
        shared = dict(zip(listing.headings(self._shared, ("name", "n")), self._shared.values(), strict=True))
        labels = [self.labels[run] or run.id[:8] for run in runs]
        return {
            "key": self.key,
            "title": self.title,
            "notes": self.ranking.notes,
            "series": series,
            "ranking": ranking_table(self.ranking, self.series_labels[: len(groups)], shared) if groups else None,
            "search": search_part(self.series, groups[0].mode if groups else None),
            "runs": [numbers[run] for run in runs],
            "table": runs_table(runs, labels, [sizes[run.dir] for run in runs]),
            "parameters": self._parameters(),
            "media": self._media(numbers, strings),
        }
