"""What TimesFM does to a series before its network sees it, on the host and in float64."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...api import Batch, Ragged, Series
from ...api.ragged import Counts, spans, starts_of
from .facts import TimesFmFacts

# A running deviation under this share of the last one counts as none.
_FLAT = 1e-6


def readable(batch: Batch, facts: TimesFmFacts) -> Batch:
    """Cut to what fits beside the horizon, without leading gaps, and with a line across others."""
    if max(batch.points) <= facts.room(max(batch.horizons)) and not np.isnan(batch.values).any():
        return batch
    parts = []
    for (values,), horizon in zip(batch.history, batch.horizons, strict=True):
        known = np.flatnonzero(~np.isnan(values))
        if 0 < len(known) < len(values):
            values = np.interp(np.arange(known[0], len(values)), known, values[known])
        parts.append(Ragged.single(values[None, -facts.room(horizon) :]))
    return replace(batch, history=Ragged.concat(parts))


def running_scaled(
    values: Series, points: Counts, before: Series | None, patch: int
) -> tuple[Series, Series]:
    """Each patch, scaled by the mean and the deviation of its series up to its own end.

    Also [(count, mean, deviation), series] of all the values, which `before` has of earlier ones.
    """
    firsts, tokens = starts_of(points), -(-points // patch)
    count, origin, spread = np.zeros((3, len(points))) if before is None else before
    # Sums of squares lose nothing about a value of the series' own.
    origin = values[firsts] if before is None else origin
    offsets = values - origin.repeat(points)
    sizes = np.full(tokens.sum(), patch)
    sizes[starts_of(tokens)] = points - (tokens - 1) * patch
    rows, places, starts = np.arange(len(points)).repeat(tokens), spans(0, tokens), starts_of(sizes)

    # A row for each series, so that no sum runs on into another.
    sums = np.zeros((3, len(points), tokens.max()))
    sums[:, rows, places] = sizes, *(np.add.reduceat(x, starts) for x in (offsets, offsets**2))
    sums[0, :, 0] += count
    sums[2, :, 0] += count * spread**2
    counts, totals, squares = sums.cumsum(axis=2)[:, rows, places]
    means = totals / counts
    deviations = np.sqrt(np.maximum(squares / counts - means**2, 0))

    lasts = np.cumsum(tokens) - 1
    divisors = np.where(deviations <= _FLAT * deviations[lasts][rows], np.inf, deviations)
    scaled = (offsets - means.repeat(sizes)) / divisors.repeat(sizes)
    return scaled, np.stack([counts[lasts], origin + means[lasts], deviations[lasts]])
