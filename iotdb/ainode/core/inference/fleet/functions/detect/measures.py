"""Measures the ways in which a series can be odd. Each gives a signal, which then gets a limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from .calibration import Calibrator, Measure
from .profile import References, gather
from .running import (
    KnownSteps,
    delayed,
    median_of_three,
    running_count,
    running_mean,
    running_reduce,
)


class _Width(NamedTuple):
    """The settings of all measures of one width, which is how many values they combine."""

    min_ticks: float
    """The least distance that is odd, in ticks of the sensor's resolution."""
    min_errors: float
    """The same, in usual errors of one value."""
    error_reach: float
    """The `Measure.reach` of an error."""
    level_reach: float
    """The `Measure.reach` of a level."""


_WIDTHS = {
    1: _Width(2.5, 6.0, 6.0, 4.0),
    4: _Width(1.5, 3.5, 5.5, 3.0),
    16: _Width(1.5, 2.0, 3.5, 2.5),
    64: _Width(1.5, 1.0, 2.5, 2.5),
    256: _Width(1.5, 0.5, 2.5, 2.5),
}
# A measure of more values than this is lasting, and not sudden.
_SUDDEN_WIDTH = 4
_JUMP_REACH = 7.0
# With no more steps in a day than this, the daily wave moves far in one step.
_STEPS_OF_A_COARSE_DAY = 48
# A level is not odd within this many times the distance at which the profile expects it.
_BEYOND_PROFILE = 1.5
# Over many values, this share of the profile's furthest distance is allowed in any case.
_SHARE_OF_PROFILE_PEAK = 0.25
# For independent values, the square of their spread over their usual change is below this.
_INDEPENDENT_RATIO = 0.7
# A series that wanders may go this many spreads further. That leeway shrinks once its age exceeds
# `_WANDERINGS` times the steps that it takes to cross its spread.
_WANDERING_SPREADS = 10.0
_WANDERINGS = 100.0
_NOISE_WIDTH = 32
_NOISE_REACH = 2.0
# Noise must change by these factors at least.
_QUIETER = 6.0
_NOISIER = 3.0
_DRIFT_WIDTH = 32
# A drift is odd at this many usual errors, and at this many times its own median.
_DRIFT_ERRORS = 3.5
_DRIFT_MEDIANS = 12.0
_DRIFT_HISTORY_WIDTHS = 3
# A fault stays odd while this share of the last `_HOLDING_WIDTH` values was odd, and one of the
# last `_HOLDING_VALUES` reached `_HOLDING_SCORE`.
_HOLDING_SHARE = 0.25
_HOLDING_WIDTH = 32
_HOLDING_VALUES = 4
_HOLDING_SCORE = 0.5


@dataclass(frozen=True)
class Sensors:
    """What all the measures of a stack share. Each array is [series, steps]."""

    known: KnownSteps
    calibrator: Calibrator
    tick: Series
    """The smallest change that the sensor can show."""
    usual_error: Series
    ages: Counts
    """How many steps have passed since the series' first."""


class _ExpectedSide:
    """How far the profile expects a series to lie above its usual level, or below it."""

    def __init__(self, distances: Series) -> None:
        self._peaks = distances
        self._sums = distances
        self._width = 1

    def allowance(self, width: int) -> Series:
        """Return the distance that the profile excuses in a mean of so many values.

        Each call builds on the last, so the widths must rise.
        """
        self._peaks = running_reduce(np.fmax, self._peaks, width, covered=self._width)
        self._sums = running_reduce(np.add, self._sums, width, covered=self._width)
        self._width = width
        expected = self._peaks
        if width > _SUDDEN_WIDTH:
            expected = np.fmax(self._sums / width, _SHARE_OF_PROFILE_PEAK * self._peaks)
        allowed = np.fmax(expected, 0)
        allowed *= _BEYOND_PROFILE
        return allowed


class Deviation:
    """A signed distance from what is usual, measured over few values and over many.

    With `scale`, it is measured in that unit. With `expected`, which says how far up and down the
    profile expects it, the two directions are measured apart.
    """

    def __init__(
        self,
        kind: str,
        distances: Series,
        sensors: Sensors,
        *,
        usual_error: Series | float = 0.0,
        scale: Series | float = 1.0,
        expected: tuple[Series, Series] | None = None,
    ) -> None:
        self._kind = kind
        distances = distances / scale
        known = sensors.known
        self._distances = distances
        self._tick = sensors.tick / scale
        self._usual_error = usual_error
        self._known = known
        self._sides = None if expected is None else [_ExpectedSide(side) for side in expected]
        packed = known.pack(distances)
        is_known = ~np.isnan(packed)
        counts = running_count(is_known)
        # A step with nothing to compare with must not blank the long means after it.
        self._smoothed = median_of_three(np.where(is_known | (counts == 0), packed, 0))
        changes = known.unpack(packed - delayed(packed, 1))
        self._leeway = self._wandering_leeway(changes, known.unpack(counts.astype(float)), sensors)

    def _wandering_leeway(self, changes: Series, values_seen: Series, sensors: Sensors) -> Series:
        """Return how much further a young series may go if it wanders slowly.

        Values that follow one another closely are few independent ones, and show less of a range.
        """
        spread, roughness = sensors.calibrator.usual(np.abs([self._distances, changes]))
        # A random walk takes about this many steps to cross its spread.
        wandering_steps = (spread / np.maximum(roughness, self._tick)) ** 2 - _INDEPENDENT_RATIO
        youth = (_WANDERINGS * wandering_steps / values_seen).clip(0, 1)
        return np.fmax(_WANDERING_SPREADS * spread * youth, 0)

    def sudden(self) -> Iterator[Measure]:
        """Yield the measures of the last value, and of the last four."""
        kind = "relation" if self._kind == "relation" else "spike"
        yield from self._measures(kind, self._distances, 1)
        # The mean of two medians of three rests on four values.
        means = self._known.unpack(running_mean(self._smoothed, 2))
        yield from self._measures(self._kind, means, _SUDDEN_WIDTH)

    def lasting(self, was_odd: Flags) -> Iterator[Measure]:
        """Yield the long means. What was odd by itself must not keep them high after its end."""
        calm = np.where(self._known.pack(was_odd.astype(float)) == 1, 0, self._smoothed)
        means = running_mean(calm, 16)
        yield from self._measures(self._kind, self._known.unpack(means), 16)
        for width in (64, 256) if self._kind == "pattern" else (64,):
            means = running_reduce(np.add, means, width, covered=width // 4) / 4
            yield from self._measures("drift", self._known.unpack(means), width)

    def _measures(self, kind: str, distances: Series, width: int) -> Iterator[Measure]:
        settings = _WIDTHS[width]
        floor = _floor(settings, self._tick, self._usual_error)
        floor += self._leeway
        if self._sides is None:
            sizes = np.abs(distances)
            yield Measure(kind, sizes, floor, width, settings.error_reach, is_lone_error=width == 1)
            return
        for signal, side in zip((distances, -distances), self._sides, strict=True):
            side_floor = side.allowance(width)
            side_floor += floor
            yield Measure(kind, signal, side_floor, width, settings.level_reach)


def jump_measure(changes: Series, errors: Series, sensors: Sensors, steps_in_a_day: int) -> Measure:
    """Measure changes from the last values that neither follow the profile nor return to it."""
    jumps = np.fmin(np.abs(changes), np.abs(errors))
    jumps = np.fmin(jumps, np.abs(errors - recent_median(errors, sensors.known)))
    if steps_in_a_day <= _STEPS_OF_A_COARSE_DAY:
        # Without a profile, the first day's jumps would be the daily wave, and not the noise.
        np.copyto(jumps, np.nan, where=sensors.ages < steps_in_a_day)
    floor = _floor(_WIDTHS[1], sensors.tick, sensors.usual_error)
    return Measure("spike", jumps, floor, 1, _JUMP_REACH, is_lone_error=True)


def noise_measures(values: Series, sensors: Sensors, references: References) -> Iterator[Measure]:
    """Measure how rough the last values are, by third differences, which no wave moves."""
    known = KnownSteps(values)
    differences = known.pack(values)
    for _ in range(3):
        differences = differences - delayed(differences, 1)
    roughness = np.log(known.unpack(running_mean(np.abs(differences), _NOISE_WIDTH)) + sensors.tick)
    change = roughness - sensors.calibrator.usual(roughness)
    # A weekend may be quieter than the week, so a change must also be one from last week.
    np.copyto(change, np.nan, where=references.is_young)
    weekly_change = roughness - gather(roughness, references.weeks[:, :1])[0]
    quieter = np.where(weekly_change > change, -weekly_change, -change)
    noisier = np.where(weekly_change < change, weekly_change, change)
    yield Measure("flat", quieter, np.log(_QUIETER), _NOISE_WIDTH, _NOISE_REACH)
    yield Measure("noise", noisier, np.log(_NOISIER), _NOISE_WIDTH, _NOISE_REACH)


def drift_scores(
    distances: Series, sensors: Sensors, scale: Series, references: References
) -> Series:
    """Score the distances from the profile of long ago, which a slow drift has not carried along.

    A limit that is set by recent peaks would rise with the drift. So this one is set by the
    median, and is no higher than it was back then.
    """

    def at_most_as_long_ago(values: Series) -> Series:
        return np.fmin(values, references.value_long_ago(values))

    known = KnownSteps(distances)
    # The shorter mean ends the event soon after the series has come back.
    short = running_mean(median_of_three(known.pack(distances)), _DRIFT_WIDTH // 2)
    long = (short + delayed(short, _DRIFT_WIDTH // 2)) / 2
    means = known.unpack(np.minimum(np.abs(short), np.abs(long)))
    has_history = running_count(~np.isnan(means)) > _DRIFT_HISTORY_WIDTHS * _DRIFT_WIDTH
    median = at_most_as_long_ago(np.where(has_history, sensors.calibrator.usual(means), np.nan))
    noise = running_reduce(np.fmax, at_most_as_long_ago(scale), _DRIFT_WIDTH // 2)
    floor = np.fmax(_DRIFT_ERRORS * noise, _WIDTHS[64].min_ticks * sensors.tick)
    return np.fmax(means / np.maximum(_DRIFT_MEDIANS * median, floor), 0)


def holding_scores(sudden: Series, known: KnownSteps) -> Series:
    """Keep a long fault odd through a lull, as when a stuck value crosses the profile."""
    if np.count_nonzero(sudden >= 1) < _HOLDING_SHARE * _HOLDING_WIDTH:
        return np.zeros_like(sudden)
    packed = known.pack(sudden)
    odd_share = running_mean((packed >= 1).astype(float), _HOLDING_WIDTH)
    lately = running_reduce(np.fmax, packed, _HOLDING_VALUES)
    is_held = (odd_share >= _HOLDING_SHARE) & (lately >= _HOLDING_SCORE)
    return np.fmax(known.unpack(is_held.astype(float)), 0)


def recent_median(values: Series, known: KnownSteps) -> Series:
    """Return the median of the three values before each step."""
    return known.unpack(delayed(median_of_three(known.pack(values)), 1))


def _floor(settings: _Width, tick: Series, usual_error: Series | float) -> Series:
    """Return the least distance that is odd, from the resolution and the usual error."""
    floor = settings.min_ticks * tick
    return np.fmax(floor, settings.min_errors * usual_error, out=floor)
