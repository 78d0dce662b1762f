"""Turns text covariates into numbers, as `chronos-forecasting` does.

`read_categories` first replaces each text with its rank, so that it can be resampled. `encode` then
gives each window its codes from that window's past alone, so that no later value can leak in.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...api import Series
from ...api.ragged import Counts, owners_of
from ..limits import MAX_CATEGORIES
from ..quality.status import StatusReport
from ..quality.texts import NULL_RANK, TextColumn
from ..request.series import SeriesRows

# A key is a window's index times this, plus a rank. So one search serves all windows.
_KEYS_PER_WINDOW = 2 * NULL_RANK


def read_categories(
    texts: TextColumn, name: str, fleet: SeriesRows, column: int, report: StatusReport
) -> Iterator[None]:
    """Fill a column of the fleet with the ranks of its texts. Yields to pause."""
    # Only a group of one series can have more texts than the limit.
    for series in texts.groups():
        rows = slice(fleet.times.begins[series.start], fleet.times.ends[series.stop - 1])
        distinct = yield from texts.distinct(series, MAX_CATEGORIES)
        if len(distinct) <= MAX_CATEGORIES:
            fleet.values[column, rows] = yield from texts.ranks(series, distinct)
        else:
            fleet.values[column, rows] = NULL_RANK
            report.fail(
                series.start,
                f"The text covariate {name} has more than {MAX_CATEGORIES:,} different values, "
                "which is the limit. Leave it out, or convert it if it holds numbers.",
            )


def encode(past: Series, future: Series, targets: Series, points: Counts, horizons: Counts) -> None:
    """Replace the ranks in `past` and `future` with codes, for windows that lie side by side.

    With one target, a category becomes that target's smoothed mean in it. With several, it becomes
    its rank in the window. A NULL in the future is unknown, unless the past has some too.
    `points` and `horizons` have the length of each window's past and future.
    """
    past_windows = owners_of(points)
    past_known = ~np.isnan(past)
    past_keys = past_windows[past_known] * float(_KEYS_PER_WINDOW) + past[past_known]
    keys, key_indices = np.unique(past_keys, return_inverse=True)
    key_windows = (keys // _KEYS_PER_WINDOW).astype(np.int64)
    if len(targets) == 1:
        has_target = ~np.isnan(targets[0])
        values = np.where(has_target, targets[0], 0)
        # The window's mean counts as one more row of each category, and stands for a new one.
        default_codes = np.bincount(past_windows, values) / np.bincount(past_windows, has_target)
        sums = np.bincount(key_indices, values[past_known], len(keys))
        counts = np.bincount(key_indices, has_target[past_known], len(keys))
        codes = (default_codes[key_windows] + sums) / (1 + counts)
    else:
        default_codes = np.full(len(points), np.nan)
        codes = np.arange(len(keys), dtype=np.float64) - key_windows.searchsorted(key_windows)
    past[past_known] = codes[key_indices]

    future_known = ~np.isnan(future)
    future_windows = owners_of(horizons)[future_known]
    future_ranks = future[future_known]
    future_keys = future_windows * float(_KEYS_PER_WINDOW) + future_ranks
    matches = keys.searchsorted(future_keys)
    # The appended items serve a key that sorts after all others.
    seen_before = np.append(keys, -1)[matches] == future_keys
    defaults = np.where(future_ranks == NULL_RANK, np.nan, default_codes[future_windows])
    future[future_known] = np.where(seen_before, np.append(codes, 0)[matches], defaults)
