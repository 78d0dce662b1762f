"""Finds the series of a call that need no model: the unusable, and the constant."""

from __future__ import annotations

import numpy as np

from ...api import Batch, InvalidRequest, ModelFacts, Series
from ...api.request import FLOAT32_MAX
from ..options import advice


def suspects(batch: Batch, facts: ModelFacts) -> list[int]:
    """The series that are worth a closer look. Empty ones are not among them."""
    values = batch.history.values
    offsets = batch.history.offsets
    if not values.size:
        return []
    if len(offsets) == 2 and len(values) == 1:
        lowest, highest = values.item(values.argmin()), values.item(values.argmax())
        return [] if -FLOAT32_MAX <= lowest < highest <= FLOAT32_MAX else [0]
    # The first pair lets a gap through, and the second does not.
    low, high = (np.fmin, np.fmax) if facts.accepts_gaps else (np.minimum, np.maximum)
    bounds = np.array(offsets)
    filled = np.flatnonzero(np.diff(bounds))
    starts = bounds[filled]
    lows, highs = low.reduceat(values, starts, axis=1), high.reduceat(values, starts, axis=1)
    odd = (lows < -FLOAT32_MAX) | (highs > FLOAT32_MAX)
    # A covariate may be constant, or missing altogether.
    targets = batch.params.targets
    found = filled[odd.any(axis=0) | ~(lows[:targets] < highs[:targets]).all(axis=0)]
    if batch.params.covariates and (wild := np.abs(batch.future.values) > FLOAT32_MAX).any():
        owners = np.searchsorted(batch.future.offsets[1:], np.nonzero(wild)[1], side="right")
        found = np.union1d(found, owners)
    return found.tolist()


def check_values(series: Batch, skipped_rows: int, facts: ModelFacts) -> None:
    """For a batch of one series. Raises InvalidRequest."""
    future = series.future_values
    values = series.values if future is None else _with_future(series.values, future)

    def first(where: np.ndarray) -> str:
        column, row = np.argwhere(where)[0]
        return f"{values[column, row]:g} in row {skipped_rows + row + 1} of column {column + 1}"

    if (too_large := np.abs(values) > FLOAT32_MAX).any():
        raise InvalidRequest(f"Input holds {first(too_large)}; values must lie within ±3.4e38.")
    gaps = np.isnan(series.values[: series.params.targets])
    if (empty := gaps.all(axis=1)).any():
        raise InvalidRequest(f"Input column {empty.argmax() + 1} holds only NULL or NaN.")
    if gaps.any() and not facts.accepts_gaps:
        model_id = series.params.model_id
        raise InvalidRequest(
            f"Model {model_id} cannot forecast across a gap, and the input holds NULL "
            f"or {first(gaps)}. Fill the gap{advice('accepts_gaps')}."
        )


def _with_future(values: Series, future: Series) -> Series:
    targets = np.zeros((len(values) - len(future), future.shape[1]))
    return np.concatenate([values, np.concatenate([targets, future])], axis=1)
