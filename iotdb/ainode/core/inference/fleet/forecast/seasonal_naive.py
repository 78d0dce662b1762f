"""`seasonal_naive`: the baseline that repeats the last season. It needs no pool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...api import Ragged, Series
from ...api.facts import FittedFacts
from ...api.options import Reader, whole_number
from ...api.ragged import Counts, spans
from .. import limits
from ..resample.resampled import GridGroup

NAIVE = "seasonal_naive"
SEASON_OPTION = "season"

# Where the last season has a gap, the forecast looks up to this many seasons back.
_MAX_SEASONS_BACK = 28


@dataclass(frozen=True)
class SeasonalNaiveFacts(FittedFacts):
    """The properties of the baseline, which let the fleet treat it like any other model."""

    fills_horizon: bool = True
    season: int | None = None
    """The steps in a season. With None, each series gets the usual season for its step."""

    def option_readers(self) -> Mapping[str, Reader]:
        return {SEASON_OPTION: whole_number(1, limits.HISTORY_STEPS)}


def season_lengths(group: GridGroup, season: int | None) -> Counts:
    """Return the steps in a season for each series of a group.

    That is `season` if it is given. Otherwise it is the likeliest season that fits into the series'
    history twice, or 1 if none fits. For steps below a day, that is a day or else an hour. For
    daily steps it is a week, and for weeks, months or quarters it is a year.
    """
    seasons = np.full(len(group.start_slots), season or 1)
    if season:
        return seasons
    history_steps = group.resampled.starts - group.resampled.begins
    steps = np.broadcast_to(group.grid.step, len(seasons))
    distinct_steps, first_members = np.unique(steps, return_index=True)
    for step, member in zip(distinct_steps, first_members, strict=True):
        likeliest_first = group.grid.select(np.array([member])).seasons()
        # The likeliest is written last, so that it wins.
        for candidate in reversed(likeliest_first):
            seasons[(steps == step) & (2 * candidate <= history_steps)] = candidate
    return seasons


def repeat_last_season(history: Ragged, horizons: Counts, seasons: Counts) -> Series:
    """Return the seasonal naive forecasts of all windows, as [targets, steps].

    Each step gets the latest value at the same place in the season. If no recent season has one
    there, it gets the window's last value.
    """
    # Each of these has one item for each step to forecast.
    begins = history.offset_array[:-1].repeat(horizons)
    ends = history.offset_array[1:].repeat(horizons)
    seasons = seasons.repeat(horizons)
    in_last_season = ends - seasons + spans(0, horizons) % seasons

    forecasts = np.full((len(history.values), len(ends)), np.nan)
    for values, forecast in zip(history.values, forecasts, strict=True):
        missing = np.arange(len(ends))
        for seasons_back in range(_MAX_SEASONS_BACK):
            positions = in_last_season[missing] - seasons_back * seasons[missing]
            in_window = positions >= begins[missing]
            forecast[missing[in_window]] = values[positions[in_window]]
            missing = missing[np.isnan(forecast[missing])]
            if not len(missing):
                break
        if len(missing):
            known = np.flatnonzero(~np.isnan(values))
            last_known = known[known.searchsorted(ends[missing]) - 1]
            forecast[missing] = values[last_known]
    return forecasts
