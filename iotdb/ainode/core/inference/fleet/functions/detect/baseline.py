"""Scores every step of a stack of series against their own past, with no model.

Each target is compared with its profile, with its usual level and with its last values. Nothing
here reads a later step or another series. A score of 1 is where an alarm begins by default.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from ....api.request import FLOAT32_MAX
from ...request.options import ResampleOptions
from . import regression, stretches
from .calibration import Calibrator, Measure
from .measures import (
    Deviation,
    Sensors,
    drift_scores,
    holding_scores,
    jump_measure,
    noise_measures,
    recent_median,
)
from .profile import Expectation, Ranking, References, gather
from .resolution import resolution
from .running import KnownSteps, running_mean
from .stack import STACK_VALUES, Stack

KINDS = ("silence", "schedule", "flat", "level", "pattern", "spike", "relation", "noise", "drift")
"""The kinds of anomaly. A row that is odd in several ways gets the first of those kinds."""

# References that differ by less than this many usual errors differ by chance.
_CHANCE_ERRORS = 3.0
# The scale at a time of day is a mix of its own estimate and the whole day's. Both weigh the same
# when their contrast, which is the log of their ratio, is this.
_DISTINCT_SCALE = 0.7
_LARGEST_CONTRAST = 30
# The scale at a time of day is estimated over a window of at most a day divided by this.
_PARTS_OF_A_DAY = 6
# A longer silence is an outage, and not a part of the series' schedule.
_LONGEST_BREAK_DAYS = 4


@dataclass(frozen=True)
class Scores:
    """What the baseline found. Each array is [targets, steps], for one series or for a stack."""

    adjusted: Series
    """The values without the effect of the covariates."""
    effect: Series
    """How far the covariates move the values."""
    expected: Series
    usual_error: Series
    """How far a value usually lies from what was expected."""
    unexplained: Flags
    """Whether a forecast has nothing to go by, as on a holiday or at a new setpoint."""
    sudden: Series
    """The highest score of the last few values."""
    jump: Series
    """The score of the change from the values just before. It is one of the sudden scores."""
    lasting: Series
    """The highest score of what builds up slowly."""
    silence: Series
    sudden_by_kind: dict[str, Series]
    lasting_by_kind: dict[str, Series]
    holidays: Flags

    @classmethod
    def concat(cls, parts: Sequence[Scores]) -> Scores:
        """Join the scores of some targets to those of others with the same steps."""
        return parts[0] if len(parts) == 1 else cls._combined(parts, np.vstack)

    def select(self, rows: slice, steps: slice) -> Scores:
        """Return the scores of some of the targets and steps."""
        return self._combined([self], lambda arrays: arrays[0][rows, steps])

    @classmethod
    def _combined(cls, parts: Sequence[Scores], combine: Callable[[list[Any]], Any]) -> Scores:
        """Apply a function to each array, together with its counterparts in the other parts."""

        def visit(items: list[Any]) -> Any:
            if isinstance(items[0], dict):
                return {name: visit([item[name] for item in items]) for name in items[0]}
            return combine(items)

        return cls(**visit([vars(part) for part in parts]))

    def by_kind(self, steps: Counts, factors: Series) -> dict[str, Series]:
        """Return the scores of these steps by kind. The sudden ones are scaled by `factors`."""
        scores = dict.fromkeys(KINDS, np.zeros_like(factors)) | {"silence": self.silence[:, steps]}
        scores |= {kind: part[:, steps] * factors for kind, part in self.sudden_by_kind.items()}
        for kind, part in self.lasting_by_kind.items():
            scores[kind] = np.maximum(scores[kind], part[:, steps])
        return scores


def score_stack(
    stack: Stack, options: ResampleOptions, since: int
) -> Generator[None, None, list[Scores]]:
    """Return the scores of each series of a stack. It yields wherever it can pause.

    Before the time `since`, a lasting score may be given as 0 if it is too low to be odd.
    """
    targets = options.columns.targets
    scores = yield from _Scorer(stack, options, since).scores()
    return [
        scores.select(slice(number * targets, (number + 1) * targets), stack.span(history))
        for number, history in enumerate(stack.histories)
    ]


class _Piece(NamedTuple):
    """Some rows of a stack, which are scored at once. Each array is [targets, steps]."""

    readings: Series
    effect: Series
    """How far the covariates move the readings."""
    doubt: Series | None
    """How wrong the effect may be, as [downward and upward, targets, steps].

    It is None without covariates.
    """
    relation_errors: Series | None
    """What the series' other targets do not explain, if it has several."""

    def select(self, rows: slice) -> _Piece:
        """Return some of the rows."""
        return _Piece._make(None if array is None else array[..., rows, :] for array in self)

    def adjusted(self) -> Series:
        """Return the readings without the effect of the covariates, or NaN if that is unknown."""
        if self.doubt is None:
            return self.readings
        return np.where(np.isinf(self.doubt[0]), np.nan, self.readings - self.effect)

    def is_in_doubt(self, tick: Series) -> Flags:
        """Return whether the effect may be wrong by more than the sensor's resolution."""
        if self.doubt is None:
            return np.zeros(tick.shape, bool)
        is_in_doubt: Flags = self.doubt.max(axis=0) > tick
        return is_in_doubt

    def beyond_doubt(self, distances: Series) -> Series:
        """Return the part of each signed distance that exceeds the doubt downward or upward."""
        if self.doubt is None:
            return distances
        return distances - distances.clip(-self.doubt[0], self.doubt[1])


class _Normal(NamedTuple):
    """What is normal at each step of a piece, going by the steps before it."""

    level: Series
    """The usual level, whatever the time of day."""
    profile: Expectation
    """The profile by the local clock, with the range that either clock allows."""
    compromise: Series
    """The mean of the two clocks' profiles."""
    recent: Series
    """The median of the last three values."""
    scale: Series
    """The usual size of the profile's error at this time of day."""
    expected: Series
    """The profile or the last values, whichever has been closer."""
    usual_error: Series


class _Scorer:
    """Scores one stack. Its arrays have a row for each target of each series."""

    def __init__(self, stack: Stack, options: ResampleOptions, since: int) -> None:
        self._stack = stack
        self._options = options
        self._targets = options.columns.targets
        self._steps_in_a_day = stack.histories[0].steps_in_a_day
        spans = [stack.span(history) for history in stack.histories]
        self._begins = self._by_row([span.start for span in spans])
        self._ends = self._by_row([span.stop for span in spans])
        self._first_returned = min(
            span.start + int(history.times.searchsorted(since))
            for span, history in zip(spans, stack.histories, strict=True)
        )
        steps = len(stack.round_times)
        self._ages = np.arange(steps) - self._begins[:, None]
        self._calibrator = Calibrator(stack.first_slot, steps, self._steps_in_a_day, self._begins)
        self._clocks = self._references_by_clock()
        self._references = self._clocks[0]

    def _by_row(self, steps: list[int]) -> Counts:
        """Turn a step for each series into one for each row, or into one for all if they agree.

        A stack is cut into pieces only if it has a single series, whose one step fits every piece.
        """
        return np.array(steps[:1]) if len(set(steps)) == 1 else np.repeat(steps, self._targets)

    def scores(self) -> Generator[None, None, Scores]:
        """Relate the columns to one another, and then score a bounded piece at a time."""
        yield None
        readings = self._stack.readings(self._targets)
        readings.clip(-FLOAT32_MAX, FLOAT32_MAX, out=readings)
        whole = _Piece(readings, np.broadcast_to(0.0, readings.shape), None, None)
        if self._options.columns.covariates:
            whole = yield from self._with_covariate_effects(whole)
        if self._targets > 1:
            whole = yield from self._with_relation_errors(whole)
        parts = []
        piece_rows = max(1, STACK_VALUES // readings.shape[1])
        for first in range(0, len(readings), piece_rows):
            part = yield from self._score_piece(whole.select(slice(first, first + piece_rows)))
            parts.append(part)
        return Scores.concat(parts)

    def _score_piece(self, piece: _Piece) -> Generator[None, None, Scores]:
        """Find what is normal, then what is suddenly odd, and then what builds up slowly."""
        references = self._references
        values = piece.adjusted()
        normal, sensors = yield from self._find_normal(values, piece.readings)
        is_in_doubt = piece.is_in_doubt(sensors.tick)
        errors = piece.beyond_doubt(_profile_errors(values, normal))
        deviations = yield from _deviations(piece, values, errors, normal, sensors)

        changes = piece.beyond_doubt(values - normal.recent)
        jump, sudden = yield from self._sudden_scores(changes, errors, deviations, sensors)
        highest_sudden = _highest(sudden)
        was_odd = highest_sudden >= 1
        calm_values = np.where(was_odd | is_in_doubt, np.nan, values)
        lasting = yield from self._lasting_scores(calm_values, was_odd, deviations, sensors)
        # The deviations hold many arrays, whose memory the next ones can use.
        del deviations
        yield None

        profile = normal.profile
        may_repeat = (values == profile.expected) | (values == profile.low) | is_in_doubt
        _keep_highest(
            lasting, "flat", stretches.flat_scores(piece.readings, sensors.known, may_repeat)
        )
        old_low = references.value_long_ago(np.fmin(profile.low, values))
        old_high = references.value_long_ago(np.fmax(profile.high, values))
        moved = piece.beyond_doubt(values - values.clip(old_low, old_high))
        moved[was_odd] = np.nan
        _keep_highest(lasting, "drift", drift_scores(moved, sensors, normal.scale, references))
        _keep_highest(lasting, "pattern", holding_scores(highest_sudden, sensors.known))
        yield None

        longest_break = _LONGEST_BREAK_DAYS * self._steps_in_a_day
        silence, sudden["schedule"] = stretches.presence_scores(
            piece.readings, references, longest_break, self._ends
        )
        return Scores(
            adjusted=values,
            effect=piece.effect,
            expected=normal.expected + piece.effect,
            usual_error=normal.usual_error,
            unexplained=is_in_doubt | references.holidays,
            sudden=np.maximum(highest_sudden, sudden["schedule"]),
            jump=jump,
            lasting=_highest(lasting),
            silence=silence,
            sudden_by_kind=sudden,
            lasting_by_kind=lasting,
            holidays=np.broadcast_to(references.holidays, values.shape),
        )

    def _find_normal(
        self, values: Series, readings: Series
    ) -> Generator[None, None, tuple[_Normal, Sensors]]:
        """Return what is normal at each step, and how precise each sensor is."""
        known = KnownSteps(readings)
        calibrator = self._calibrator
        level, size = calibrator.usual(np.array([values, np.abs(readings)]))
        tick = known.unpack(resolution(known.pack(readings), known.pack(size)))
        yield None

        profile = self._references.profile(values, self._steps_in_a_day)
        compromise = profile.expected
        if len(self._clocks) > 1:
            by_utc = self._clocks[1].profile(values, self._steps_in_a_day)
            compromise = (profile.expected + by_utc.expected) / 2
            low = np.fmin(profile.low, by_utc.low)
            high = np.fmax(profile.high, by_utc.high)
            profile = Expectation(profile.expected, low, high)
        yield None

        recent = recent_median(values, known)
        misses = np.abs([values - profile.expected, values - recent])
        profile_error, recent_error = calibrator.usual(misses)
        scale = np.maximum(self._scale(misses[0], profile_error), tick)
        follows_recent = (profile_error > recent_error) | np.isnan(profile.expected)
        normal = _Normal(
            level=level,
            profile=profile,
            compromise=compromise,
            recent=recent,
            scale=scale,
            expected=np.where(follows_recent, recent, profile.expected),
            usual_error=np.maximum(np.fmin(scale, recent_error), tick),
        )
        yield None
        smaller_error = np.fmin(profile_error, recent_error)
        return normal, Sensors(known, calibrator, tick, smaller_error, self._ages)

    def _sudden_scores(
        self, changes: Series, errors: Series, deviations: Sequence[Deviation], sensors: Sensors
    ) -> Generator[None, None, tuple[Series, dict[str, Series]]]:
        """Return the score of a jump, and the highest score of each kind of sudden fault."""
        measures = [jump_measure(changes, errors, sensors, self._steps_in_a_day)]
        for deviation in deviations:
            measures += deviation.sudden()
        scores = yield from self._calibrator.scores(measures)
        jump = np.fmax(next(scores), 0)
        by_kind = _by_kind(measures[1:], scores)
        _keep_highest(by_kind, measures[0].kind, jump)
        yield None
        return jump, by_kind

    def _lasting_scores(
        self, calm_values: Series, was_odd: Flags, deviations: Sequence[Deviation], sensors: Sensors
    ) -> Generator[None, None, dict[str, Series]]:
        """Return the highest score of each kind of fault that builds up slowly."""
        measures = [measure for deviation in deviations for measure in deviation.lasting(was_odd)]
        yield None
        measures += noise_measures(calm_values, sensors, self._references)
        scores = yield from self._calibrator.scores(measures, exact_from=self._first_returned)
        return _by_kind(measures, scores)

    def _references_by_clock(self) -> list[References]:
        """Return the references by the local clock, and also by UTC if that clock changes.

        A series may follow either clock.
        """
        history = self._stack.histories[0]
        times = self._stack.round_times
        clock = history.grid.clock
        if history.step > clock.day:
            return [References.by_season(len(times), next(iter(history.grid.seasons()), None))]
        local = self._stack.wall_times
        walls = [local]
        if history.step <= clock.hour and np.ptp(local - times):
            walls.append(times + (local[0] - times[0]))
        return [
            References.on_clock(wall, history.step, clock.day, history.calendar, self._begins)
            for wall in (walls if self._options.calendar else walls[-1:])
        ]

    def _with_covariate_effects(self, piece: _Piece) -> Generator[None, None, _Piece]:
        effect = np.zeros_like(piece.readings)
        doubt = np.zeros((2, *effect.shape))
        for number, history in enumerate(self._stack.histories):
            span = self._stack.span(history)
            periods = self._calibrator.periods_within(span)
            like_day = np.maximum(self._references.like_days[span, :1] - span.start, -1)
            covariates = history.values[self._targets :].clip(-FLOAT32_MAX, FLOAT32_MAX)
            inputs = regression.numeric_inputs(covariates, self._options.columns.categories)
            for row in range(number * self._targets, (number + 1) * self._targets):
                effect[row, span], doubt[:, row, span] = yield from regression.covariate_effect(
                    piece.readings[row, span], inputs, like_day, periods
                )
        return piece._replace(effect=effect, doubt=doubt)

    def _with_relation_errors(self, piece: _Piece) -> Generator[None, None, _Piece]:
        values = piece.readings - piece.effect
        if piece.doubt is not None:
            values[piece.doubt.any(axis=0)] = np.nan
        errors = np.full_like(values, np.nan)
        for number, history in enumerate(self._stack.histories):
            rows = slice(number * self._targets, (number + 1) * self._targets)
            span = self._stack.span(history)
            periods = self._calibrator.periods_within(span)
            errors[rows, span] = yield from regression.relation_errors(values[rows, span], periods)
        return piece._replace(relation_errors=errors)

    def _scale(self, misses: Series, overall: Series) -> Series:
        """Return the usual size of the profile's error at each time of day."""
        # The window is centered on the same time of earlier days, so it still reads only the past.
        width = 2 ** int(np.log2(max(self._steps_in_a_day // _PARTS_OF_A_DAY, 1)))
        is_known = ~np.isnan(misses)
        known_share = running_mean(is_known.astype(float), width)
        means = running_mean(np.where(is_known, misses, 0), width) / known_share
        np.copyto(means, np.nan, where=self._ages < width - 1)
        days = self._references.recent_days
        centered = np.minimum(days + width // 2, np.arange(len(days))[:, None] - 1)
        centered[days < 0] = -1
        ranking = Ranking(gather(means, centered))
        # To be noisy, a time must have been so on most days, and to be quiet on three in four.
        median = ranking.at(ranking.counts // 2)
        upper = ranking.at(3 * ranking.counts // 4)
        local = np.fmin(np.fmax(overall, median), upper)
        # An estimate from a few days is noisy, so it counts only as far as it clearly differs.
        contrast = np.log(local / overall).clip(-_LARGEST_CONTRAST, _LARGEST_CONTRAST)
        trust = contrast**2 / (contrast**2 + _DISTINCT_SCALE**2)
        return np.where(overall > 0, overall * np.exp(trust * contrast), local)


def _profile_errors(values: Series, normal: _Normal) -> Series:
    """Return each value's signed distance from the profile."""
    low = normal.profile.low
    high = normal.profile.high
    # Where the references disagree by more than chance, any of them may be right.
    disagree = high - low > _CHANCE_ERRORS * normal.scale
    return values - np.where(disagree, values.clip(low, high), normal.compromise)


def _deviations(
    piece: _Piece, values: Series, errors: Series, normal: _Normal, sensors: Sensors
) -> Generator[None, None, list[Deviation]]:
    """Return the deviations from the profile, from the usual level and from the other targets."""
    deviations = [Deviation("pattern", errors, sensors, usual_error=1.0, scale=normal.scale)]
    yield None
    levels = piece.beyond_doubt(values - normal.level)
    expected = (normal.profile.high - normal.level, normal.level - normal.profile.low)
    deviations.append(
        Deviation("level", levels, sensors, usual_error=sensors.usual_error, expected=expected)
    )
    if piece.relation_errors is not None:
        deviations.append(Deviation("relation", piece.relation_errors, sensors))
    yield None
    return deviations


def _by_kind(measures: Sequence[Measure], scores: Iterable[Series]) -> dict[str, Series]:
    """Return the highest score of each kind."""
    by_kind: dict[str, Series] = {}
    for measure, measure_scores in zip(measures, scores, strict=True):
        _keep_highest(by_kind, measure.kind, measure_scores)
    return by_kind


def _keep_highest(by_kind: dict[str, Series], kind: str, scores: Series) -> None:
    """Raise a kind's scores to these, where these are higher. NaN counts as 0."""
    if kind in by_kind:
        np.fmax(by_kind[kind], scores, out=by_kind[kind])
    else:
        by_kind[kind] = np.fmax(scores, 0)


def _highest(by_kind: dict[str, Series]) -> Series:
    return functools.reduce(np.maximum, by_kind.values())
