"""Reads the argument `holidays`, and finds the calendar of each series.

The argument is a region such as 'DE-BY', or the name of a column that holds each series' region.
Further days off may follow it: 'DE-BY, 12-24, 2026-12-28'.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import TypeAlias

import numpy as np

from ...api import InvalidRequest
from ...api.errors import printable
from ...wire.frame import Frame
from .. import limits
from ..timegrid.regions import HolidayCalendar, get_region_calendar
from .columns import ColumnRoles, unquote
from .covariate_data import plain_name
from .invocation import BadArgument, Invocation, split_outside_quotes

Calendars: TypeAlias = list[HolidayCalendar | None]
"""The calendar of each series in a frame, or None for a series without holidays."""

_NO_REGION = "none"
_DAY = re.compile(r"([0-9]{4}-)?[0-9]{2}-[0-9]{2}")
# A day without a year is validated in a leap year, so that 02-29 is allowed.
_LEAP_YEAR = 2024
_MAX_EXTRA_DAYS = 1_000
_TEXT_TYPES = {"STRING", "TEXT", "OBJECT"}


@dataclass(frozen=True)
class HolidayArgument:
    """One region for all series, or the column that holds each series' region."""

    calendar: HolidayCalendar | None
    """The calendar of all series, unless there is a `column`."""
    column: int | None
    """The position in the data of the column that holds the regions."""
    column_name: str
    extra_days: frozenset[str]
    """The days off that the caller added, as MM-DD or YYYY-MM-DD."""

    @classmethod
    def from_invocation(cls, invocation: Invocation, roles: ColumnRoles) -> HolidayArgument | None:
        """Parse the argument, or return None if it is absent. Raises InvalidRequest."""
        items = _argument_items(invocation, roles)
        if not items:
            return None
        name, *days = items
        if _DAY.fullmatch(name):
            raise BadArgument(
                "holidays must begin with a region or a column, since that says when the weekend "
                f"is. Further days off follow it, as in 'DE-BY, {name}'."
            )
        limits.check(len(days), _MAX_EXTRA_DAYS, "further days off in holidays")
        extra_days = frozenset(map(_parse_day, days))

        # A column with exactly this name wins over a region, and a region over a column whose
        # name differs in case. So `id` means the key, but `ID` means Indonesia.
        column = _find_text_column(name, invocation, roles, normalize=str)
        if column is None and name in roles.names and not name.isupper():
            raise BadArgument(
                f"holidays names {printable(name)}, which is no column of text in the data. "
                "If a region is meant, write it in capitals."
            )
        if column is None:
            try:
                return cls(_region_calendar(name, extra_days), None, "", extra_days)
            except InvalidRequest as unknown_region:
                column = _find_text_column(name, invocation, roles, normalize=plain_name)
                if column is None:
                    raise BadArgument(
                        f"holidays: {unknown_region} It may also name a key or a column of text; "
                        f"the data has {roles.format_names()}."
                    ) from None
        return cls(None, column, roles.format_names([column]), extra_days)

    def calendars(
        self, rows: Frame, text_columns: Sequence[int], fail: Callable[[int, str], None]
    ) -> Generator[None, None, Calendars]:
        """Return the calendar of each series, and call `fail` for those without a clear region.

        `text_columns` is the layout's `texts`. The generator yields wherever it can pause.
        """
        if self.column is None:
            return [self.calendar] * rows.series
        # A text column is run-length encoded, so only the runs that overlap a series are read.
        regions = rows.texts[text_columns.index(self.column)]
        offsets = rows.offsets
        row_ends = np.cumsum(regions.counts)
        byte_ends = np.cumsum(regions.sizes.clip(0))
        first_runs = row_ends.searchsorted(offsets[:-1], "right").tolist()
        last_runs = row_ends.searchsorted(offsets[1:] - 1, "right").tolist()
        outcomes: dict[frozenset[bytes], HolidayCalendar | str | None] = {}
        calendars: Calendars = []
        for series, (first, last) in enumerate(zip(first_runs, last_runs, strict=True)):
            ends = byte_ends[first : last + 1].tolist()
            sizes = regions.sizes[first : last + 1].clip(0).tolist()
            texts = frozenset(
                bytes(regions.data[end - size : end]) for size, end in zip(sizes, ends, strict=True)
            )
            if texts not in outcomes:
                outcomes[texts] = self._calendar_or_reason(texts)
            outcome = outcomes[texts]
            if isinstance(outcome, str):
                fail(series, outcome)
                calendars.append(None)
            else:
                calendars.append(outcome)
            yield None
        return calendars

    def _calendar_or_reason(self, texts: frozenset[bytes]) -> HolidayCalendar | str | None:
        """Return the calendar that a series' region texts agree on, or why there is none."""
        # Some rows may lack the region, such as those that hold only a covariate's future.
        names = sorted({text.decode(errors="replace").strip() for text in texts} - {""})
        opening = f"holidays reads {self.column_name}"
        if not names:
            return (
                f"{opening}, which is empty for this series. Give it a region, or '{_NO_REGION}' "
                "to forecast it without holidays."
            )
        try:
            calendar = _region_calendar(names[0], self.extra_days)
            for name in names[1:]:
                if _region_calendar(name, self.extra_days) != calendar:
                    return (
                        f"{opening}, which holds both '{printable(names[0])}' and "
                        f"'{printable(name)}' for this series. Make it a key, or give it one value."
                    )
        except InvalidRequest as unknown_region:
            return f"{opening}, and {unknown_region}"
        return calendar


def _argument_items(invocation: Invocation, roles: ColumnRoles) -> list[str]:
    """Return the region or column, and then the extra days."""
    argument = invocation.arguments.get("holidays", "")
    if not isinstance(argument, str):
        return list(argument)
    if argument in roles.names:
        return [argument]
    return split_outside_quotes(argument, ",;")


def _region_calendar(name: str, extra_days: frozenset[str]) -> HolidayCalendar | None:
    if name.strip().lower() == _NO_REGION:
        return None
    return replace(get_region_calendar(name.strip()), extra_days=extra_days)


def _find_text_column(
    name: str, invocation: Invocation, roles: ColumnRoles, normalize: Callable[[str], str]
) -> int | None:
    """Return the position of the text column with this name, once both names are normalized."""
    if name not in roles.names:
        name = unquote(name)
    for position, column in enumerate(invocation.columns):
        holds_text = column.type in _TEXT_TYPES and position != roles.time
        if holds_text and column.name and normalize(column.name) == normalize(name):
            return position
    return None


def _parse_day(text: str) -> str:
    """Return a valid day as MM-DD or YYYY-MM-DD. Raises BadArgument."""
    # Python's timestamps come with a time of day.
    text = text.strip().removesuffix(" 00:00:00")
    try:
        match = _DAY.fullmatch(text)
        if not match:
            raise ValueError
        has_year = bool(match[1])
        date.fromisoformat(text if has_year else f"{_LEAP_YEAR}-{text}")
    except ValueError:
        raise BadArgument(
            "After its region, holidays takes further days off, such as 12-24 for every year or "
            f"2026-12-28, and not '{printable(text)}'. For several regions, name a column that "
            "holds each series' region."
        ) from None
    return text
