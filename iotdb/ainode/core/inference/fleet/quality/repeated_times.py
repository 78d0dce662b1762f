"""Rows that share a time: several series without their key, or rows that were sent again."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.times import NO_GAP, Times
from .status import StatusReport

# A second source that began lately shows among this many rows.
_RECENT_ROWS = 48
# A value that went through a FLOAT column differs by less than this share.
_ROUNDING = 1e-6


def check_repeated_times(
    block: SeriesRows, steps: Counts, options: ResampleOptions, report: StatusReport
) -> None:
    """Fails the targets with many different values at one time, unless `aggregate` is given.

    For a sum, it sets the values of rows that were sent again to NULL.
    """
    if options.aggregate is None:
        _fail_mixtures(block, steps, options, report)
    elif options.aggregate == "sum" and not options.counter:
        _drop_copies(block, options, report)


def _fail_mixtures(
    block: SeriesRows, steps: Counts, options: ResampleOptions, report: StatusReport
) -> None:
    # Rows that are stored on change, or events, may well come in bursts.
    reach = np.zeros_like(steps) if options.filled else steps // 20
    close = block.times.gaps <= reach.repeat(block.times.counts)
    if not len(members := np.flatnonzero(_are_many(block.times, close))):
        return
    suspects = block.select(members)
    reason = (
        "Many rows share a time and have different values. If they are several series, add the "
        f"column that tells them apart to {'ORDER BY' if options.sql else 'keys'}. "
        f"To combine them, set {options.spell('aggregate', 'sum')} or another aggregate."
    )
    for target in range(options.columns.targets):
        known = np.isfinite(suspects.values[target])
        times = suspects.times.where(known)
        values = suspects.values[target, known]
        changes = np.abs(np.diff(values, append=0))
        differ = changes > _ROUNDING * np.abs(values)
        mixed = _are_many(times, differ & (times.gaps == 0))
        close = times.gaps <= reach[members].repeat(times.counts)
        mixed |= _are_many(times, differ & close) & _lie_apart(times, values, changes, close)
        report.fail_many(suspects.ids[mixed], reason, [target])


def _are_many(times: Times, rows: Flags) -> Flags:
    """Whether the flagged rows are a fifth of a series, or a third of its recent rows."""
    flagged = np.flatnonzero(rows)
    until_end = flagged.searchsorted(times.ends)
    counts = until_end - flagged.searchsorted(times.begins)
    recent = until_end - flagged.searchsorted(np.maximum(times.ends - _RECENT_ROWS, times.begins))
    many = (5 * counts >= times.counts) & (counts >= np.clip(times.counts // 2, 1, 3))
    return many | (3 * recent >= _RECENT_ROWS)


def _lie_apart(times: Times, values: Series, changes: Series, close: Flags) -> Flags:
    """Whether rows at about one time differ by far more than a burst of samples would."""
    if not len(values):
        return np.zeros(len(times), bool)
    bursts: Counts = np.cumsum(~close) - ~close
    burst_means = np.bincount(bursts, values) / np.bincount(bursts)
    between = ~close & (times.gaps != NO_GAP)
    burst_changes = np.abs(np.diff(burst_means, append=0))[bursts]

    def mean(per_row: Series, rows: Flags) -> Series:
        return np.bincount(times.owners[rows], per_row[rows], len(times)) / times.count(rows)

    return mean(changes, close) > 4 * mean(burst_changes, between)


def _drop_copies(block: SeriesRows, options: ResampleOptions, report: StatusReport) -> None:
    """Two sales may be equal by chance. Rows are copies only where chance cannot explain them."""
    times = block.times
    if not (same_time := times.gaps == 0).any():
        return
    targets = block.values[: options.columns.targets]
    following = np.roll(targets, -1, axis=1)
    equal = ((targets == following) | (np.isnan(targets) & np.isnan(following))).all(axis=0)
    twins = equal & same_time & ~np.isnan(targets).all(axis=0)
    twin_counts = times.count(twins)
    later = ~same_time & (times.gaps != NO_GAP)
    chance = (times.count(equal & later) + 1) / (times.count(later) + 1)
    copied = (times.count(same_time & ~equal) == 0) & (chance**twin_counts < 0.02)
    targets[:, twins & copied[times.owners]] = np.nan
    report.note(block.ids[copied], "Some rows were there twice, and count once in its sums.")
    report.note(
        block.ids[(twin_counts > 0) & ~copied],
        "Some rows have the same time and value, and each counts in its sums.",
    )
