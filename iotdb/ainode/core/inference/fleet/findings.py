"""Sums up the data warnings, alarms and scores of a run, for its report.

The node sums them up for each slice, and the runner merges the slices. A summary names only a few
series, so its size does not grow with the fleet.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

# How many of each kind a summary names.
_MAX_DOUBTS = 50
_MAX_ALARMS = 50
_MAX_HARD_SERIES = 10

MEAN_SCORES = ("mae", "mase", "coverage")
"""The scores that are averaged over the fleet."""

Key = tuple[str | None, ...]
"""The values of a series' key columns."""


class DataWarning(NamedTuple):
    """A data warning: a series that was answered although its data may have been misread."""

    key: Sequence[str | None]
    note: str


class Alarm(NamedTuple):
    """The row of an event at which `fleet_detect` says to alert."""

    time_ms: int
    score: float
    kind: str
    """The kind of anomaly. It is empty unless the call has `details`."""
    key: Sequence[str | None] = ()


class Score(NamedTuple):
    """One model's scores for one target of one series. NaN stands for NULL."""

    model: str
    target: str
    mae: float
    mase: float
    coverage: float
    rank: int
    beats_baseline: bool


class HardSeries(NamedTuple):
    """A series that is hard to forecast, with the MASE of the model that did best on it."""

    key: Sequence[str | None]
    target: str
    model: str
    mase: float


@dataclass
class SeriesFindings:
    """The alarms and scores of one series."""

    alarms: list[Alarm] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)


@dataclass
class Findings:
    """The summary of a slice or of a run."""

    doubts: list[DataWarning] = field(default_factory=list)
    alarm_count: int = 0
    alarms: list[Alarm] = field(default_factory=list)
    """The latest alarms, with the newest first."""
    hard_series: list[HardSeries] = field(default_factory=list)
    """The series with the highest MASE, with the worst first."""
    score_sums: dict[str, dict[str, Counter[str]]] = field(default_factory=dict)
    """By target and model: the sums of `_score_terms` over the series."""

    @classmethod
    def from_series(cls, by_key: Mapping[Key, SeriesFindings], doubts: Mapping[Key, str]) -> Self:
        """Sum up the findings of single series, and the notes of those with a data warning."""
        summary = cls(doubts=[DataWarning(key, note) for key, note in doubts.items()])
        for key, series in by_key.items():
            summary.alarm_count += len(series.alarms)
            summary.alarms += [alarm._replace(key=key) for alarm in series.alarms]
            summary._add_scores(key, series.scores)
        summary._keep_the_most_urgent()
        return summary

    def merge(self, other: Mapping[str, Any]) -> None:
        """Add another summary, in the form that `as_json` gives."""
        self.doubts += map(DataWarning._make, other.get("doubts", ()))
        self.alarm_count += other.get("alarm_count", 0)
        self.alarms += map(Alarm._make, other.get("alarms", ()))
        self.hard_series += map(HardSeries._make, other.get("hard_series", ()))
        for target, sums_by_model in other.get("score_sums", {}).items():
            for model, sums in sums_by_model.items():
                self._sums(target, model).update(sums)
        self._keep_the_most_urgent()

    def as_json(self) -> dict[str, Any]:
        """Return a copy for `json.dumps`, without the parts that are empty."""
        return {name: deepcopy(value) for name, value in vars(self).items() if value}

    def _add_scores(self, key: Sequence[str | None], scores: Sequence[Score]) -> None:
        best_by_target: dict[str, Score] = {}
        for score in scores:
            self._sums(score.target, score.model).update(_score_terms(score))
            if score.rank == 1 and math.isfinite(score.mase):
                best_by_target.setdefault(score.target, score)
        for best in best_by_target.values():
            self.hard_series.append(HardSeries(key, best.target, best.model, best.mase))

    def _sums(self, target: str, model: str) -> Counter[str]:
        return self.score_sums.setdefault(target, {}).setdefault(model, Counter())

    def _keep_the_most_urgent(self) -> None:
        del self.doubts[_MAX_DOUBTS:]
        self.alarms.sort(key=lambda alarm: (alarm.time_ms, alarm.score), reverse=True)
        del self.alarms[_MAX_ALARMS:]
        self.hard_series.sort(key=lambda series: series.mase, reverse=True)
        del self.hard_series[_MAX_HARD_SERIES:]


def _score_terms(score: Score) -> dict[str, float]:
    """Return what one series adds to a model's sums. A NULL adds to neither sum nor count."""
    terms: dict[str, float] = {
        "best": int(score.rank == 1),
        "beats_baseline": int(score.beats_baseline),
    }
    for name in MEAN_SCORES:
        value = getattr(score, name)
        if math.isfinite(value):
            terms[name] = value
            terms[f"{name}_count"] = 1
    return terms
