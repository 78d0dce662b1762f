"""Finds the series whose times are dates written as numbers, such as 20240131, and no count."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...api.ragged import Counts, Flags
from ...wire.frame import NULL
from ..request.invocation import NANOSECONDS, Invocation, TimeScale
from ..timegrid.times import Times
from .status import StatusReport

_MONTH = 100, 1, 12
_DAY = 100, 1, 31
_HOUR = 100, 0, 24
_SIXTY = 100, 0, 59
_FORMS = {
    "%Y%m": [_MONTH],
    "%Y%m%d": [_MONTH, _DAY],
    "%Y%m%d%H": [_MONTH, _DAY, _HOUR],
    "%Y%m%d%H%M": [_MONTH, _DAY, _HOUR, _SIXTY],
    "%Y%m%d%H%M%S": [_MONTH, _DAY, _HOUR, _SIXTY, _SIXTY],
    "%y%m%d": [_MONTH, _DAY],
    "%Y%j": [(1000, 1, 366)],
    "a year and a week": [(100, 1, 53)],
    "a year and a quarter": [(10, 1, 4)],
}
"""What follows the year: each part's size, and its range."""
# The years 2000 to 2049, as a spreadsheet counts days.
_SPREADSHEET_DAYS = range(36_526, 54_789)
# Dates in any form have 5 to 14 digits. Milliseconds from 2001 to 2286 have 13, as no form does.
_DATE_RANGES = (10**4, 10**12), (10**13, 10**14)
_SERIES_BETWEEN_PAUSES = 100


def check_numbered_dates(
    times: Times, invocation: Invocation, report: StatusReport
) -> Iterator[None]:
    """Fails each series on its own times alone. It yields for a pause."""
    scale = invocation.times
    if not (scale and scale.numbers):
        return
    ticks_per_unit = NANOSECONDS[scale.unit] // NANOSECONDS[scale.tick]
    ids = np.flatnonzero(times.counts >= 3)
    begins = times.begins[ids]
    ends = times.ends[ids]
    samples = times.ticks[np.array([begins, (begins + ends) // 2, ends - 1])] // ticks_per_unit
    if not any(((samples >= low) & (samples < high)).any() for low, high in _DATE_RANGES):
        return
    fitting = {form: np.asarray(_fits(samples, form).any(axis=0)) for form in _FORMS}
    like_days = np.asarray(_are_spreadsheet_days(samples).any(axis=0)) & scale.unit_assumed
    suspects = np.flatnonzero(np.any([like_days, *fitting.values()], axis=0))
    for count, member in enumerate(suspects.tolist(), 1):
        ticks = times.ticks[begins[member] : ends[member]]
        ticks = np.unique(ticks[ticks != NULL])
        forms = [form for form, fits in fitting.items() if fits[member]]
        reason = _date_form_reason(ticks // ticks_per_unit, forms)
        if not reason and like_days[member]:
            reason = _spreadsheet_reason(ticks, ticks_per_unit, invocation, scale)
        if reason:
            report.fail(int(ids[member]), reason)
        if count % _SERIES_BETWEEN_PAUSES == 0:
            yield None


def _date_form_reason(numbers: Counts, forms: list[str]) -> str | None:
    """The status of a series in which nearly all the times have one of these forms."""
    for form in forms:
        dates = numbers[_fits(numbers, form)]
        if len(dates) < max(3, 0.9 * len(numbers)):
            continue
        # The rarer forms also fit a plain count, which has no jumps.
        if form.startswith("%Y%m") or np.ptp(np.diff(dates)) > 0:
            remedy = f"pandas.to_datetime(times.astype(str), format='{form}')"
            return (
                f"Times such as {dates[0]} and {dates[-1]} look like dates written as numbers "
                f"({form}), which are not evenly spaced. Convert them to real times"
                + (f", as in {remedy}." if "%" in form else ".")
            )
    return None


def _spreadsheet_reason(
    ticks: Counts, ticks_per_unit: int, invocation: Invocation, scale: TimeScale
) -> str | None:
    """The status of a series whose result would differ if its times were a spreadsheet's days."""
    numbers = ticks // ticks_per_unit
    if _are_spreadsheet_days(numbers).mean() < 0.9:
        return None
    # Whole numbers at even steps go on in the same way, whatever they count.
    even = not (ticks % ticks_per_unit).any() and len(np.unique(np.diff(numbers))) <= 1
    if even and not _needs_calendar(invocation):
        return None
    return (
        f"Times such as {numbers[0]} and {numbers[-1]} look like a spreadsheet's days. "
        "Convert them with pandas.to_datetime(times, unit='D', origin='1899-12-30').dt.round('s'), "
        f"or set time_unit='{scale.unit}' if they are a plain count."
    )


def _needs_calendar(invocation: Invocation) -> bool:
    """Scores and anomalies look for a season, and a duration with a unit needs real times."""
    durations = "output_interval", "align_to", "max_staleness", "horizon"
    has_unit = any(not invocation.text(name, "0").isdigit() for name in durations)
    return has_unit or invocation.function != "fleet_forecast"


def _are_spreadsheet_days(numbers: Counts) -> Flags:
    return (numbers >= _SPREADSHEET_DAYS.start) & (numbers < _SPREADSHEET_DAYS.stop)


def _fits(numbers: Counts, form: str) -> Flags:
    fits = np.ones(numbers.shape, bool)
    for size, lowest, highest in reversed(_FORMS[form]):
        numbers, parts = np.divmod(numbers, size)
        fits &= (parts >= lowest) & (parts <= highest)
    first_year, last_year = (10, 40) if form.startswith("%y") else (1900, 2100)
    return fits & (numbers >= first_year) & (numbers <= last_year)
