"""The forms in which the network sees a series, and how their forecasts become one answer.

There are up to four: the values and their differences, each as they are and negated. A short series
is upsampled in all of them. Where the library decides from float32 values, so does this code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...api import Batch, Ragged, Series
from ...api.ragged import Counts, Flags, spans, starts_of
from . import trend
from .facts import Chronos3Facts, Switches

# From this size on, every float32 is a whole number, so the float64 value must be tested instead.
_FIRST_COARSE_FLOAT32 = 2**23


class View(NamedTuple):
    """One form of a series."""

    differenced: bool
    negated: bool


class Views:
    """Works out which views a batch's series need, builds them, and combines their forecasts.

    The choice follows from the histories and the options alone, so every pass makes the same one.
    """

    def __init__(self, batch: Batch, facts: Chronos3Facts, is_first_pass: bool) -> None:
        self._batch = batch
        self._facts = facts
        self._switches = Switches.from_options(batch.params.options)
        self._starts = batch.history.offset_array[:-1]
        self._points = np.diff(batch.history.offset_array)
        self._targets = batch.values[: batch.params.targets].astype(np.float32)
        self._lowest = np.fmin.reduceat(self._targets, self._starts, axis=1)
        self._levels = _levels_around(batch.params.quantiles, facts.quantiles)
        # Only a horizon that fits one pass is upsampled.
        self._factors = self._upsampling() if is_first_pass else np.ones(len(batch), np.int64)

        self._targets_by_view: dict[View, Flags] = {}
        """For each view, [targets, series]: the targets whose answers it goes into."""
        self._add_views(np.ones(self._lowest.shape, bool), self._lowest, differenced=False)
        if self._switches.trend_differencing:
            self._differences = np.diff(self._targets, prepend=np.float32(np.nan))
            self._differences[:, self._starts] = np.nan
            targets = Ragged(self._targets, batch.history.offsets)
            trending = np.array([list(map(trend.is_trending, series)) for series in targets]).T
            lowest = np.fmin.reduceat(self._differences, self._starts, axis=1)
            self._add_views(trending, lowest, differenced=True)
        self.series: dict[View, Counts] = {
            view: np.flatnonzero(uses_view.any(axis=0))
            for view, uses_view in self._targets_by_view.items()
        }
        """For each view that any series needs, the indices of those series."""

    def first_inputs(self) -> list[Batch]:
        """Return what the first pass reads, as one batch for each view in `series`."""
        batch = self._batch
        params = replace(batch.params, quantiles=self._levels)
        # If an upsampled series is longer than this, the excess is a leading gap, and is cut off.
        longest = self._facts.longest_upsampled_history
        points = np.where(self._factors > 1, np.minimum(self._points, longest), self._points)
        horizons = np.array(batch.horizons)
        inputs = []
        for view, series in self.series.items():
            values = batch.values
            if view.differenced:
                values = np.concatenate([self._differences, values[params.targets :]])
            factors = self._factors[series]
            history_starts = (self._starts + self._points - points)[series]
            history = _stretch(values, history_starts, points[series], factors, view.negated)
            future_starts = batch.future.offset_array[series]
            future = _stretch(
                batch.future.values, future_starts, horizons[series], factors, view.negated
            )
            inputs.append(Batch(params, history, future))
        return inputs

    def first_totals(self) -> Series:
        """Return what `trend.accumulate` starts from, as [series, targets, 1 + levels]."""
        totals = np.zeros((len(self._batch), len(self._targets), 1 + len(self._levels)))
        totals[:, :, 0] = self._targets[:, self._starts + self._points - 1].T
        return totals

    def combine(self, predicted: Sequence[Ragged], totals: Series) -> Ragged:
        """Return one pass's answer, from its forecast of each view. Update `totals` in place."""
        forecasts = dict(zip(self.series, predicted, strict=True))
        steps = np.array(predicted[0].lengths) // self._factors
        answer = self._average_with_negative(forecasts, steps, differenced=False)
        if View(differenced=True, negated=False) in forecasts:
            differences = self._average_with_negative(forecasts, steps, differenced=True)
            self._blend_in_trends(answer, differences, steps, totals)
        if self._switches.clip_nonnegative:
            np.maximum(answer, 0, out=answer, where=_by_step(self._lowest >= 0, steps))
        if self._switches.snap_integers:
            # Adding zero turns a negative zero into a plain one.
            np.copyto(answer, answer.round() + 0.0, where=_by_step(self._are_whole(), steps))
        asked = self._batch.params.quantiles
        if asked:
            facts_with_levels = replace(self._facts, quantiles=self._levels)
            quantiles = facts_with_levels.quantiles_of(answer[:, 1:], asked)
            answer = np.concatenate([answer[:, :1], quantiles], axis=1)
        return Ragged.from_lengths(answer.reshape(self._batch.params.outputs, -1), steps)

    def _blend_in_trends(
        self, answer: Series, differences: Series, steps: Counts, totals: Series
    ) -> None:
        """Average each trending target's answer with its summed differences, in place."""
        view = View(differenced=True, negated=False)
        starts = starts_of(steps)
        for index in self.series[view]:
            trending = self._targets_by_view[view][:, index]
            selection = trending, slice(None), slice(starts[index], starts[index] + steps[index])
            from_trend, totals[index, trending] = trend.accumulate(
                differences[selection], self._levels, totals[index, trending]
            )
            answer[selection] = (answer[selection] + from_trend) / 2

    def _add_views(self, uses_view: Flags, lowest: Series, differenced: bool) -> None:
        """Note which targets need the values or the differences, and which their negative too."""
        if uses_view.any():
            self._targets_by_view[View(differenced, negated=False)] = uses_view
        # A series that touches zero has a floor there, which the negated series would not show.
        mirrored = uses_view & (lowest != 0)
        if self._switches.symmetric_averaging and mirrored.any():
            self._targets_by_view[View(differenced, negated=True)] = mirrored

    def _upsampling(self) -> Counts:
        """Return how often each series' steps are repeated. Leading gaps count as no history."""
        batch = self._batch
        history = self._points
        if history.max() > self._facts.longest_upsampled_history:
            present = np.flatnonzero(~np.isnan(batch.values).all(axis=0))
            first_present = np.append(present, batch.values.shape[1])[
                present.searchsorted(self._starts)
            ]
            history = self._starts + self._points - first_present
        return self._facts.upsampling(history, np.array(batch.horizons), batch.params.options)

    def _average_with_negative(
        self, forecasts: Mapping[View, Ragged], steps: Counts, differenced: bool
    ) -> Series:
        """Return the forecast of the values or the differences, averaged with their negative's."""
        forecast = self._downsample(forecasts, View(differenced, negated=False), steps)
        view = View(differenced, negated=True)
        if view not in forecasts:
            return forecast
        # The negated series' lowest level is the series' highest. The median stays in front.
        mirror = [0, *range(len(self._levels), 0, -1)]
        average = (forecast - self._downsample(forecasts, view, steps)[:, mirror]) / 2
        return np.where(_by_step(self._targets_by_view[view], steps), average, forecast)

    def _downsample(self, forecasts: Mapping[View, Ragged], view: View, steps: Counts) -> Series:
        """Return a view's forecast at the original step, as [targets, 1 + levels, all steps].

        A series without this view has zeros.
        """
        series = self.series[view]
        factors = self._factors[series].repeat(steps[series])
        means = np.add.reduceat(forecasts[view].values, starts_of(factors), axis=1) / factors
        forecast = np.zeros((len(means), steps.sum()))
        forecast[:, spans(starts_of(steps)[series], steps[series])] = means
        return forecast.reshape(len(self._targets), 1 + len(self._levels), -1)

    def _are_whole(self) -> Flags:
        """Return whether all values are whole numbers, as [targets, series]."""
        exact = self._batch.values[: len(self._targets)]
        values = np.where(np.abs(self._targets) < _FIRST_COARSE_FLOAT32, self._targets, exact)
        has_fraction = np.abs(values - values.round()) > 0
        return ~np.logical_or.reduceat(has_fraction, self._starts, axis=1)


def _levels_around(asked: Sequence[float], trained: Sequence[float]) -> tuple[float, ...]:
    """Return the trained levels on either side of those asked for, and their mirror images."""
    if not asked:
        return ()
    positions = np.interp(asked, trained, np.arange(len(trained)))
    neighbours = np.union1d(np.floor(positions), np.ceil(positions)).astype(int)
    return tuple(trained[index] for index in np.union1d(neighbours, len(trained) - 1 - neighbours))


def _stretch(
    values: Series, starts: Counts, lengths: Counts, factors: Counts, negated: bool
) -> Ragged:
    """Return these parts of the values, with each step repeated by its part's factor."""
    parts = values.take(spans(starts, lengths), axis=1)
    if negated:
        np.negative(parts, out=parts)
    return Ragged.from_lengths(parts.repeat(factors.repeat(lengths), axis=1), lengths * factors)


def _by_step(flags: Flags, steps: Counts) -> Flags:
    """Repeat flags of [targets, series] to [targets, 1, the steps of all series]."""
    return flags.repeat(steps, axis=1)[:, None]
