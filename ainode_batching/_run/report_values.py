"""The figures that both the console and the report show."""

from __future__ import annotations

import math
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from iotdb.ainode.core.inference.fleet.findings import MEAN_SCORES, Alarm, Findings


class Outcome(NamedTuple):
    """How a start of a run ended."""

    status: int
    verdict: str
    seconds: float


class ScoreRow(NamedTuple):
    """A model's scores for one target, as means over the series. NaN stands for none."""

    target: str
    model: str
    scored: int
    best: int
    beats_baseline: int
    mae: float
    mase: float
    coverage: float


def score_rows(findings: Findings) -> list[ScoreRow]:
    """Return a row for each target and model. A target's most frequent winner comes first."""
    rows = [
        ScoreRow(
            target,
            model,
            sums["mae_count"],
            sums["best"],
            sums["beats_baseline"],
            *(_mean(sums, name) for name in MEAN_SCORES),
        )
        for target, sums_by_model in findings.score_sums.items()
        for model, sums in sums_by_model.items()
    ]
    return sorted(rows, key=lambda row: (row.target, -row.best, -row.beats_baseline))


def number_text(value: float) -> str:
    """Format a score with three significant digits, or as a whole number from 100 on."""
    if math.isnan(value):
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.3g}"


def alarm_time(alarm: Alarm) -> str:
    """Return the time of an alarm by the local clock."""
    return datetime.fromtimestamp(alarm.time_ms / 1000).isoformat(" ", "seconds")


def _mean(sums: Counter[str], name: str) -> float:
    count = sums[f"{name}_count"]
    return sums[name] / count if count else math.nan
