"""Combines the baseline's scores for one series with a model's forecasts, into the result's rows.

A model can change a score in two ways. It lowers a sudden score a little if the value lies within
or near its forecast band. And where it has clearly learnt a cycle that the baseline does not know,
a value far from its forecast is odd.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from ....wire.frame import NULL
from ...request.function import OK
from . import events
from .baseline import KINDS, Scores
from .history import History

CALIBRATING_VALUES = 96
"""How many of a series' first values only calibrate its limits, and are not judged."""
# Above this, a score grows only with the logarithm, so that the scores of faults stay comparable.
_LARGEST_PLAIN_SCORE = 10.0
# A half width is half of the model's 80% band. A value within this many of them from the forecast
# has its sudden score scaled down, by a factor of no less than `_MIN_FACTOR`.
_EXCUSED_HALF_WIDTHS = 1.5
_MIN_FACTOR = 0.7
# The model has found a cycle if its errors are this many times smaller than the baseline's, and its
# half width this many times smaller than the movement that it forecasts.
_SHARPER_THAN_BASELINE = 3.0
_SHARPER_THAN_MOVEMENT = 8.0
# It must also have been that close for this many steps, and this share of its window so far.
_MIN_CLOSE_STEPS = 4
_CLOSE_SHARE = 0.9
# A value is then odd at this many half widths from the forecast.
_ODD_HALF_WIDTHS = 12.0


class ResultRows(NamedTuple):
    """One series' part of the result."""

    integers: Counts
    """The columns time, is_anomaly and event_start."""
    doubles: Series
    """The columns of each target and its expected value, and then the score."""
    statuses: list[tuple[str, int]]
    """Each status, and for how many consecutive rows it holds."""
    kinds: Counts
    """For each row, the index in KINDS of what is odd about it, or -1."""

    @property
    def has_alarm(self) -> bool:
        """Whether is_anomaly is true in any row."""
        return bool((self.integers[1] == 1).any())


class Judgement:
    """The scores of one series. They are the baseline's until `add_forecast` is called."""

    def __init__(self, history: History, scores: Scores, since: int, threshold: float) -> None:
        self.history = history
        self.scores = scores
        self._threshold = threshold
        self._expected = scores.expected
        self._factors = np.ones_like(scores.expected)
        self._off_cycle = np.zeros_like(scores.expected)
        self._failures: dict[int, str] = {}
        self._first_judged = int(history.has_value.cumsum().searchsorted(CALIBRATING_VALUES)) + 1
        first_wanted = int(history.times.searchsorted(since))
        self._first_returned = max(self._first_judged, first_wanted)

    def first_step_that_matters(self) -> int:
        """Return the first step on whose score the returned rows depend, as far as is known.

        An event that is open in them may have begun before `since`, and so may its alarm.
        """
        starts = self._value_events(self._value_scores())[self._first_returned :]
        if not (starts >= 0).any():
            return self._first_returned
        earlier = np.flatnonzero(self.history.has_value[: starts[starts >= 0].min()])
        first = earlier[-events.LOOKBACK_VALUES :].min(initial=self._first_returned)
        return max(self._first_judged, int(first))

    def add_forecast(self, start: int, forecast: Series, failure: str | None) -> None:
        """Record the model's forecast of the window that begins at the step `start`.

        `forecast` is [targets, the point forecast and perhaps its 80% band, steps]. It leaves out
        the effect of the covariates, and may reach beyond the series' end.
        """
        scores = self.scores
        steps = slice(start, min(start + forecast.shape[2], len(self.history.times)))
        length = steps.stop - start
        point = np.where(scores.unexplained[:, steps], np.nan, forecast[:, 0, :length])
        expected = point + scores.effect[:, steps]
        np.copyto(self._expected[:, steps], expected, where=~np.isnan(expected))
        if failure:
            self._failures |= dict.fromkeys(range(start, steps.stop), failure)
        if forecast.shape[1] == 1:
            return
        middle, low, high = forecast.transpose(1, 0, 2)
        values = scores.adjusted[:, steps]
        errors = values - point
        half_widths = np.where(errors > 0, (high - middle)[:, :length], (middle - low)[:, :length])
        factors = np.abs(errors) / (_EXCUSED_HALF_WIDTHS * half_widths)
        self._factors[:, steps] = np.where(np.isnan(factors), 1, factors.clip(_MIN_FACTOR, 1))

        usual_half_width = (high - low).mean(axis=1, keepdims=True) / 2
        is_cycle = _SHARPER_THAN_MOVEMENT * usual_half_width < np.ptp(middle, axis=1, keepdims=True)
        # A narrow band proves nothing, so the model must have been right in this window so far.
        was_close = _SHARPER_THAN_BASELINE * np.abs(errors) < scores.usual_error[:, steps]
        close_before: Counts = np.cumsum(was_close, axis=1) - was_close
        is_sharper = close_before >= np.maximum(_MIN_CLOSE_STEPS, _CLOSE_SHARE * np.arange(length))
        limits = _ODD_HALF_WIDTHS * np.maximum(half_widths, usual_half_width)
        limits = np.maximum(limits, scores.usual_error[:, steps])
        self._off_cycle[:, steps] = np.fmax(np.abs(errors) / limits * (is_cycle & is_sharper), 0)

    def rows(self, bounds: tuple[float, float], with_kinds: bool) -> ResultRows:
        """Return a row for each value, for the alarm of a silence, and for a silent end."""
        history = self.history
        value_scores = self._value_scores()
        silence = self.scores.silence.max(axis=0)
        silence[: self._first_judged] = 0
        starts = self._value_events(value_scores)
        silence_starts = events.silence_starts(silence >= self._threshold)
        numbers = np.arange(len(starts))
        # One target may be silent while another is odd, and neither may hide the other's alarm.
        is_alarm = (starts == numbers) | (silence_starts == numbers)
        starts = np.maximum(starts, silence_starts)
        shown = history.has_value | is_alarm
        shown[-1] = True
        shown[: self._first_returned] = False
        shown[-1] |= history.silent_until is not None
        steps = np.flatnonzero(shown)

        times = history.times[steps]
        if history.silent_until is not None:
            times[-1] = history.silent_until
        event_times = np.where(starts[steps] < 0, NULL, history.times[starts[steps]])
        targets = len(self._expected)
        doubles = np.empty((2 * targets + 1, len(steps)))
        doubles[:-1:2] = history.values[:targets, steps]
        doubles[1::2] = self._expected[:, steps].clip(*bounds)
        doubles[-1] = _compressed(np.maximum(value_scores[0][:, steps].max(axis=0), silence[steps]))
        kinds = self._kinds(steps) if with_kinds else np.full(len(steps), -1)
        integers = np.array([times, is_alarm[steps], event_times])
        return ResultRows(integers, doubles, self._statuses(steps), kinds)

    def _value_scores(self) -> Series:
        """Return the overall, the sudden and the jump scores, as [3, targets, steps]."""
        scores = self.scores
        sudden = np.maximum(scores.sudden * self._factors, self._off_cycle)
        parts = np.array([np.maximum(sudden, scores.lasting), sudden, scores.jump * self._factors])
        parts[..., : self._first_judged] = 0
        return parts

    def _value_events(self, value_scores: Series) -> Counts:
        """Return the step of the alarm for each step whose value is odd, or else -1."""
        starts = np.full(value_scores.shape[-1], -1)
        if (value_scores[0] >= self._threshold).any():
            known = np.flatnonzero(self.history.has_value)
            score, sudden, jump = value_scores[..., known]
            places = events.event_starts(score, sudden, jump, self._threshold)
            starts[known] = np.where(places < 0, -1, known[places])
        return starts

    def _kinds(self, steps: Counts) -> Counts:
        by_kind = self.scores.by_kind(steps, self._factors[:, steps])
        by_kind["pattern"] = np.maximum(by_kind["pattern"], self._off_cycle[:, steps])
        is_odd: Flags = np.array([by_kind[kind] for kind in KINDS]).max(axis=1) >= self._threshold
        return np.where(is_odd.any(axis=0), is_odd.argmax(axis=0), -1)

    def _statuses(self, steps: Counts) -> list[tuple[str, int]]:
        if not self._failures:
            return [(OK, len(steps))]
        has_value = self.history.has_value
        return [
            (self._failures.get(step, OK) if has_value[step] else OK, 1) for step in steps.tolist()
        ]


def _compressed(scores: Series) -> Series:
    excess = np.maximum(scores / _LARGEST_PLAIN_SCORE, 1)
    return np.minimum(scores, _LARGEST_PLAIN_SCORE * (1 + np.log(excess)))
