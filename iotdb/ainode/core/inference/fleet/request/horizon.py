"""Reads how far to forecast: `output_length` in steps, or `horizon` as a duration."""

from __future__ import annotations

from dataclasses import replace

from .. import limits
from ..timegrid.horizon import longest_ticks
from .function import Parameter
from .invocation import BadArgument, Invocation
from .options import Extent, ResampleOptions

HORIZON_PARAMETER = Parameter("horizon", "INT64")
_DEFAULT_STEPS = 96
_SHORTEST_MONTH_DAYS = 28


def output_length(invocation: Invocation) -> int:
    """With `horizon` it is 1, until `with_horizon` has set the limit. Raises BadArgument."""
    if not (text := invocation.text("horizon")):
        return invocation.whole("output_length", _DEFAULT_STEPS, lowest=1)
    if "output_length" in invocation.arguments:
        raise BadArgument("Give horizon or output_length, not both.")
    if text.isdecimal() and invocation.times and not invocation.times.numbers:
        raise BadArgument(
            f"horizon is a duration, such as '1d'. For {text} steps, give output_length."
        )
    if invocation.times and not invocation.duration("horizon"):
        raise BadArgument("horizon must be a positive duration, such as 15m or 1d.")
    return 1


def with_horizon(
    options: ResampleOptions, invocation: Invocation, values_per_row: int, max_horizon: int
) -> Extent:
    """The options' extent with the argument `horizon`, if it is given. Raises BadArgument.

    A series' limit follows from the call alone, so that its outcome is the same in any frame.
    """
    extent = options.extent
    if not (duration := invocation.duration("horizon")):
        return extent
    pipe_rows = invocation.most_result_rows or limits.MAX_REPLY_VALUES
    series_rows = min(
        pipe_rows,
        limits.MAX_REPLY_VALUES // values_per_row,
        limits.MAX_GRID_VALUES // options.columns.count - extent.context,
    )
    most_steps = min(max_horizon, max(series_rows // extent.windows, 1))
    if interval := options.interval:
        shortest = interval.ticks + interval.months * _SHORTEST_MONTH_DAYS * options.clock.day
        most_steps = min(most_steps, longest_ticks(duration, options.clock) // shortest + 1)
    frame_rows = min(pipe_rows, limits.MAX_VALUES_OF_UNKNOWN_REPLY // values_per_row)
    most_rows = max(frame_rows, most_steps * extent.windows)
    return replace(extent, horizon=most_steps, duration=duration, most_rows=most_rows)


def most_series(options: ResampleOptions, values_per_row: int) -> int:
    """In one frame. Where steps are not known, each window is taken to have only one."""
    extent = options.extent
    rows = min(extent.most_rows, limits.MAX_REPLY_VALUES // values_per_row)
    known = options.interval or not extent.duration
    return max(rows // (extent.forecast_steps if known else extent.windows), 1)


def result_ticks(options: ResampleOptions) -> int:
    """The time that a series' forecasts span, if their steps are not known, or else 0."""
    extent = options.extent
    if options.interval or not extent.duration:
        return 0
    return min(extent.windows * longest_ticks(extent.duration, options.clock), limits.MAX_TIME)
