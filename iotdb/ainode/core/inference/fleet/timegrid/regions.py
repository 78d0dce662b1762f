"""The holidays and weekends of a country or region, from the `holidays` package.

A day is a number of local days since 1970, and a weekday counts from Monday as 0. The package is
imported on first use, so that calls without holidays do not pay for it.
"""

from __future__ import annotations

import difflib
import functools
import re
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np

from ...api import InvalidRequest
from ...api.errors import printable
from ...api.ragged import Counts, Flags

_WEDNESDAY = 2
_FRIDAY = 4
_SATURDAY = 5
_SUNDAY = 6
_WEEKDAY_OF_DAY_0 = 3
# Outside these years, there are only ordinary days.
_FIRST_YEAR = 1900
_LAST_YEAR = 2200
# The package files some days on which nobody works, such as Sweden's Christmas Eve, as de facto.
_CATEGORIES = {"public", "de_facto"}
# A longer text is no region's name, and is refused without a slow search for a similar one.
_MAX_NAME_LENGTH = 80
# An error message lists a country's regions in at most this many characters.
_MAX_LIST_LENGTH = 250
# A name is suggested if `difflib` finds it this similar to the one that was given.
_MIN_SIMILARITY = 0.5


class DayKinds(NamedTuple):
    """What kind of day each of some days is. Each array has the shape of the days."""

    weekdays: Counts
    stand_ins: Counts
    """The weekday that each day is expected to resemble, which is its own on an ordinary day.

    For a holiday it is the region's main day of rest. For a weekend day that is worked to make up
    for a holiday, as in China, it is Wednesday.
    """
    weekends: Flags
    """Whether each day lies in the region's weekend."""
    rest_days: Flags
    """Whether each day has the weekday of the region's main day of rest."""

    @property
    def unusual(self) -> Flags:
        """Return whether each day is expected to resemble another weekday."""
        return self.stand_ins != self.weekdays


@dataclass(frozen=True)
class HolidayCalendar:
    """The days off in one country or region."""

    country: str
    subdivision: str | None = None
    extra_days: frozenset[str] = frozenset()
    """Further days off, as MM-DD for every year or as YYYY-MM-DD."""

    def kinds(self, days: Counts) -> DayKinds:
        """Classify each day as a holiday, a weekend day or a working day."""
        weekdays = to_weekdays(days)
        kinds = DayKinds(weekdays, weekdays.copy(), *np.zeros((2, *days.shape), bool))
        years = days.astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970
        for year in np.unique(years[(years >= _FIRST_YEAR) & (years <= _LAST_YEAR)]).tolist():
            in_year = years == year
            places = days[in_year] - (date(year, 1, 1) - date(1970, 1, 1)).days
            for array, whole_year in zip(kinds, _year_table(self, year), strict=True):
                array[in_year] = whole_year[places]
        return kinds


def to_weekdays(days: Counts) -> Counts:
    """Convert days since 1970 to weekdays, with 0 for Monday."""
    return (days + _WEEKDAY_OF_DAY_0) % 7


@functools.lru_cache(maxsize=1024)
def get_region_calendar(name: str) -> HolidayCalendar:
    """Return the calendar of a region such as DE, DE-BY or Germany. Raises InvalidRequest."""
    if len(name) > _MAX_NAME_LENGTH:
        raise _unknown_region(name, None)
    countries = _countries()
    if country := countries.get(_normalize(name)):
        return HolidayCalendar(country)
    # The name of a country may have a hyphen too.
    for separator in re.finditer("[-_/ ]", name):
        if country := countries.get(_normalize(name[: separator.start()])):
            subdivisions = _subdivisions(country)
            wanted = _normalize(name[separator.end() :])
            if wanted in subdivisions:
                return HolidayCalendar(country, subdivisions[wanted])
            raise _unknown_subdivision(name, country, _nearest(wanted, subdivisions))
    raise _unknown_region(name, _nearest(_normalize(name), _all_regions()))


def _unknown_region(name: str, nearest: str | None) -> InvalidRequest:
    advice = "Write one such as 'US' or 'DE-BY'."
    if nearest:
        advice = f"Did you mean '{nearest}' ({_full_name(nearest)})?"
    return InvalidRequest(f"'{printable(name)}' is not a country or region with holidays. {advice}")


def _unknown_subdivision(name: str, country: str, nearest: str | None) -> InvalidRequest:
    refusal = _unknown_region(name, f"{country}-{nearest}" if nearest else country)
    if codes := sorted(set(_subdivisions(country).values())):
        listed = printable(", ".join(codes), _MAX_LIST_LENGTH)
        return InvalidRequest(f"{refusal} The regions of {country} are {listed}.")
    return refusal


def _nearest(name: str, codes_by_name: dict[str, str]) -> str | None:
    """Return the code of the most similar name, or None if no name is similar."""
    matches = difflib.get_close_matches(name, codes_by_name, n=1, cutoff=_MIN_SIMILARITY)
    return codes_by_name[matches[0]] if matches else None


def _full_name(region: str) -> str:
    """Return the name for a region's code, such as Germany, Bayern."""
    import holidays
    from holidays.registry import COUNTRIES

    country, _, subdivision = region.partition("-")
    key = next(key for key, names in COUNTRIES.items() if names[1] == country)
    aliases = holidays.country_holidays(country).subdivisions_aliases
    names = [name for name, code in aliases.items() if code == subdivision]
    return ", ".join([key.replace("_", " ").title(), *names[:1]])


def _normalize(name: str) -> str:
    """Return the name without case, spaces and punctuation."""
    return re.sub(r"[\s_.-]", "", name).casefold()


@functools.cache
def _countries() -> dict[str, str]:
    """Map each normalized name and code of a country to its two-letter code."""
    from holidays.registry import COUNTRIES

    return {_normalize(name): names[1] for names in COUNTRIES.values() for name in names}


@functools.cache
def _subdivisions(country: str) -> dict[str, str]:
    """Map each normalized name and code of a country's subdivisions to its code."""
    import holidays

    rules = holidays.country_holidays(country)
    codes = {code: code for code in rules.subdivisions} | rules.subdivisions_aliases
    return {_normalize(name): code for name, code in codes.items()}


@functools.cache
def _all_regions() -> dict[str, str]:
    """Map the names of all countries and subdivisions to codes such as DE and DE-BY."""
    subdivisions = {
        name: f"{country}-{code}"
        for country in sorted(set(_countries().values()))
        for name, code in _subdivisions(country).items()
        if name != _normalize(code)
    }
    return subdivisions | _countries()


@functools.lru_cache(maxsize=2048)
def _year_table(calendar: HolidayCalendar, year: int) -> DayKinds:
    """Classify each day of a year."""
    import holidays

    supported = holidays.country_holidays(calendar.country).supported_categories
    rules = holidays.country_holidays(
        calendar.country,
        calendar.subdivision,
        years=year,
        expand=False,
        categories=tuple(_CATEGORIES.intersection(supported)),
    )
    first = date(year, 1, 1)
    day_count = (date(year + 1, 1, 1) - first).days
    # Some countries have moved their weekend, so it is read from the seven days from each day on.
    days = [first + timedelta(index) for index in range(day_count + 6)]
    weekdays = np.array([day.weekday() for day in days])
    weekends = np.array([rules.is_weekend(day) for day in days])
    stand_ins = weekdays[:day_count].copy()
    rest_days = np.zeros(day_count, bool)
    for index, day in enumerate(days[:day_count]):
        week = slice(index, index + 7)
        day_of_rest = _day_of_rest(calendar.country, set(weekdays[week][weekends[week]].tolist()))
        rest_days[index] = day.weekday() == day_of_rest
        if day in rules or calendar.extra_days & {day.isoformat(), day.strftime("%m-%d")}:
            stand_ins[index] = day_of_rest
        elif day in rules.weekend_workdays:
            stand_ins[index] = _WEDNESDAY
    return DayKinds(weekdays[:day_count], stand_ins, weekends[:day_count], rest_days)


def _day_of_rest(country: str, weekend: set[int]) -> int:
    """Return the day of the weekend on which the fewest businesses are open."""
    if country == "IL":
        return _SATURDAY
    for day in _SUNDAY, _FRIDAY:
        if day in weekend:
            return day
    return max(weekend, default=_SUNDAY)
