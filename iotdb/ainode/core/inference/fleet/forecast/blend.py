"""Blends several models' forecasts, with weights from each series' latest errors.

Each member of a blend first forecasts the two windows before the start (see `trials.py`). Its
weight for a target is then in proportion to 1 / error**4, by its mean absolute error there. In a
backtest, each window is weighed by the two before it.

The point forecast is the members' weighted mean. A quantile keeps the weighted mean of its
distances from the point forecast, among the members that give quantiles. A member that fails on a
series is left out of it, and the series fails only if all members do.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...api import Series
from ...api.facts import FittedFacts
from ...api.ragged import Counts, Flags, spans, starts_of
from ..quality.status import StatusReport
from ..request.options import ForecastOptions
from ..resample.window_table import WindowTable
from .forecaster import Forecaster
from .model_list import PreparedModel

WEIGHING_WINDOWS = 2
"""How many windows before a forecast decide its weights."""

# A member's weight falls with this power of its mean absolute error.
_ERROR_POWER = 4
# Two windows often flatter a model that is usually worse. A classic model therefore starts with
# this share of a pretrained one's weight, and so does a model that cannot see a known future.
_HANDICAP = 0.25
# A smaller error, as a share of the largest, counts as this. That keeps the weights finite.
_MIN_RELATIVE_ERROR = 1e-9
_MAX_TARGETS_IN_A_NOTE = 3


class Blend:
    """The blended forecasts of one frame.

    Like a `Forecaster`, it has `values`, `points` and a `report`. The values of a target that has
    failed in the report mean nothing.
    """

    def __init__(
        self,
        members: Sequence[PreparedModel],
        forecasters: Sequence[Forecaster],
        options: ForecastOptions,
        report: StatusReport,
    ) -> None:
        self._members = members
        self._forecasters = forecasters
        self._options = options
        self.report = report
        rows = forecasters[0].values.shape[-1]
        self.values = np.empty((options.columns.targets, options.columns_per_target, rows))
        """The forecasts, as [targets, columns for each target, rows of the window table]."""

    @property
    def points(self) -> Counts:
        """The most steps that any model read for each window. It is set only with `details`."""
        # Seasonal naive reads all the history, which would hide how much the models read.
        points = [
            forecaster.points
            for member, forecaster in zip(self._members, self._forecasters, strict=True)
            if not member.is_naive
        ]
        return np.max(points or [self._forecasters[0].points], axis=0)

    def combine(self, ids: Counts, table: WindowTable, errors: Series, has_future: Flags) -> None:
        """Blend the forecasts that the members have made for these series.

        `errors` is [members, targets, series, windows], with NaN where there is none. Its first
        windows are the trials before the start, and a backtest's windows follow. `has_future` is
        [covariates, series], and says whose future is known.
        """
        options = self._options
        # `usable` is [members, targets, series].
        usable = ~np.array([forecaster.report.failed[:, ids] for forecaster in self._forecasters])
        priors = (self._prior_weights(has_future)[:, None] * usable)[..., None]
        # Each window is weighed by those just before it, which become a new last axis.
        earlier_errors = sliding_window_view(errors, WEIGHING_WINDOWS, axis=-1)
        earlier_errors = earlier_errors[..., : options.extent.windows, :]
        weights = _weights(earlier_errors, priors)

        window_numbers = table.numbers(ids).ravel()
        lengths = table.lengths[window_numbers]
        rows = spans(table.first_rows[window_numbers], lengths)
        forecasts = [forecaster.values[..., rows] for forecaster in self._forecasters]
        point_forecasts = np.array([forecast[:, :1] for forecast in forecasts])
        point = _weighted_mean(point_forecasts, weights, lengths)
        self.values[:, :1, rows] = point.clip(*options.bounds)

        if options.quantiles:
            with_quantiles = [
                index for index, member in enumerate(self._members) if member.options.quantiles
            ]
            columns = slice(1, 1 + len(options.quantiles))
            member_quantiles = np.array([forecasts[index][:, columns] for index in with_quantiles])
            distances = member_quantiles - point_forecasts[with_quantiles]
            quantile_weights = _weights(earlier_errors[with_quantiles], priors[with_quantiles])
            quantiles = point + _weighted_mean(distances, quantile_weights, lengths)
            self.values[:, columns, rows] = quantiles.clip(*options.bounds)
            lacks_quantiles = usable.any(axis=0) & ~usable[with_quantiles].any(axis=0)
            note = "It has no quantiles, since every model that gives them was left out."
            self.report.note(ids[lacks_quantiles.any(axis=0)], note, warning="quantiles")
        if options.extent.backtest:
            # The last column has the actual values, which are the same for all members.
            self.values[:, -1, rows] = forecasts[0][:, -1]

        self._fail_unforecast_targets(ids, usable)
        self._note_weights(ids, usable, weights[..., -1])
        self._note_left_out_members(ids, usable)

    def _prior_weights(self, has_future: Flags) -> Series:
        """Return the weights before any error is known, as [members, series]."""
        priors = np.ones((len(self._members), has_future.shape[1]))
        for prior, member in zip(priors, self._members, strict=True):
            if isinstance(member.facts, FittedFacts):
                prior *= _HANDICAP
            if not member.facts.takes_covariates:
                prior[has_future.any(axis=0)] *= _HANDICAP
        return priors

    def _fail_unforecast_targets(self, ids: Counts, usable: Flags) -> None:
        """Fail each target on which all members failed, with their reasons."""
        for target, index in np.argwhere(~usable.any(axis=0)).tolist():
            series = int(ids[index])
            reasons = [forecaster.report.reason(series, target) for forecaster in self._forecasters]
            if len(set(reasons)) == 1:
                status = str(reasons[0])
            else:
                status = " ".join(
                    f"{member.label}: {reason}"
                    for member, reason in zip(self._members, reasons, strict=True)
                )
            self.report.fail(series, status, [target])

    def _note_weights(self, ids: Counts, usable: Flags, weights: Series) -> None:
        blended = np.flatnonzero(usable.any(axis=(0, 1)))
        self.report.note(
            ids[blended], lambda index: self._format_weights(weights[..., blended[index]])
        )

    def _note_left_out_members(self, ids: Counts, usable: Flags) -> None:
        is_blended = usable.any(axis=0)
        for member, forecaster, is_usable in zip(
            self._members, self._forecasters, usable, strict=True
        ):
            is_left_out = is_blended & ~is_usable
            for index in np.flatnonzero(is_left_out.any(axis=0)).tolist():
                first_target = int(is_left_out[:, index].argmax())
                reason = forecaster.report.reason(int(ids[index]), first_target)
                self.report.note(ids[[index]], f"{member.label} was left out: {reason}")

    def _format_weights(self, weights: Series) -> str:
        """Return the note for one series. `weights` is [members, targets], NaN where one failed."""
        columns = self._options.columns
        sentences = []
        for target in np.flatnonzero(~np.isnan(weights[0]))[:_MAX_TARGETS_IN_A_NOTE].tolist():
            listed = ", ".join(
                f"{member.label} {weight:.2f}"
                for member, weight in zip(self._members, weights[:, target], strict=True)
            )
            for_target = f" for {columns.name(target)}" if columns.targets > 1 else ""
            when = " in the last window" if self._options.extent.backtest > 1 else ""
            sentences.append(f"Weights{for_target}{when}: {listed}.")
        return " ".join(sentences)


def mean_errors(forecasts: Series, actuals: Series, lengths: Counts) -> Series:
    """Return the mean absolute error of each window, as [targets, windows], or NaN without one.

    The windows lie end to end in the inputs, which are [targets, steps].
    """
    errors = np.abs(forecasts - actuals)
    is_known = np.isfinite(errors)
    window_starts = starts_of(lengths)
    sums = np.add.reduceat(np.where(is_known, errors, 0), window_starts, axis=1)
    counts = np.add.reduceat(is_known, window_starts, axis=1, dtype=np.int64)
    return sums / counts


def _weighted_mean(values: Series, weights: Series, lengths: Counts) -> Series:
    """Average [members, targets, columns, rows] over the members.

    `weights` is [members, targets, series, windows], and `lengths` has each window's row count.
    The values of a member whose weight is 0 may be NaN.
    """
    row_weights = weights.reshape(*weights.shape[:2], 1, -1).repeat(lengths, axis=-1)
    # Summing distances from the heaviest member keeps a value exact if all members agree on it.
    heaviest = np.take_along_axis(values, row_weights.argmax(axis=0)[None], axis=0)[0]
    weighted_distances = np.where(row_weights == 0, 0, row_weights * (values - heaviest))
    return heaviest + weighted_distances.sum(axis=0)


def _weights(errors: Series, priors: Series) -> Series:
    """Return weights of [members, ...] that add up to 1, from errors of [members, ..., windows].

    They are NaN where no member has a prior weight.
    """
    is_scored = ~np.isnan(errors) & (priors > 0)[..., None]
    has_score: Flags = np.asarray(is_scored.any(axis=-1))
    # Members are compared on the windows that all of them forecast, if there are any.
    is_common = (is_scored | ~has_score[..., None]).all(axis=0)
    is_counted = is_scored & (is_common | ~is_common.any(axis=-1, keepdims=True))
    member_errors = np.where(is_counted, errors, 0).sum(axis=-1) / is_counted.sum(axis=-1)
    largest = np.fmax.reduce(member_errors, axis=0)
    relative_errors = np.where(largest > 0, member_errors / largest, 1).clip(_MIN_RELATIVE_ERROR)
    # A member without a score gets no weight, unless no member has a score.
    merits = np.where(has_score, relative_errors**-_ERROR_POWER, ~has_score.any(axis=0))
    weights = priors * merits
    return weights / weights.sum(axis=0)
