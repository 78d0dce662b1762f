"""Draws a fleet function's result."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from iotdb.ainode.core.inference.api.errors import printable

from . import libraries
from .error import FleetError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HORIZONS_OF_HISTORY, _MOST_PANELS = 4, 50
_READINGS: dict[str, Any] = {
    "color": "0.35",
    "lw": 0.8,
    "marker": ".",
    "ms": 3,
    "label": "readings",
}


def plot(
    result: Any,
    history: Any = None,
    *,
    keys: str | Iterable[Hashable] | None = None,
    timecol: Hashable | None = None,
    most: int = 4,
) -> Figure:
    """Draw the first series of a result, with their bands or events. It needs matplotlib.

    Args:
        result: As a fleet function gives it, or a table that stores it.
        history: The data that was forecast. Its latest part is drawn before each forecast.
        keys: The columns that tell series apart. By default, those before the time.
        timecol: By default the column `time`.
        most: Panels to draw. Each is one target of one series, and failed ones are left out.

    Raises:
        FleetError: A column is missing, or there is nothing to draw.
    """
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise FleetError("Pictures need matplotlib: pip install matplotlib") from None
    if not 1 <= most <= _MOST_PANELS:
        raise FleetError(f"most must be from 1 to {_MOST_PANELS}, not {most}.")
    rows = _frame(result)
    time = _column(rows, "time" if timecol is None else timecol)
    if keys is None:
        keys = rows.columns[: rows.columns.get_loc(time)]
    names = [_column(rows, key) for key in (keys.split(",") if isinstance(keys, str) else keys)]
    if not (drawn := list(itertools.islice(_panels(rows, names, time), most))):
        raise FleetError("The result has no values to draw.")
    past = None if history is None else _frame(history)
    # A key may hold dollar signs.
    with rc_context(
        {"text.parse_math": False, "date.converter": "concise", "axes.formatter.useoffset": False}
    ):
        figure = Figure(figsize=(9, 0.4 + 2 * len(drawn)), layout="constrained")
        for panel, (key, series, target) in zip(
            figure.subplots(len(drawn), squeeze=False)[:, 0], drawn, strict=True
        ):
            if past is not None:
                panel.plot(*_readings(past, key, series[time], target), **_READINGS)
            (_draw_events if "is_anomaly" in series else _draw)(panel, series, time, target)
            title = ", ".join("NULL" if pd.isna(n) else printable(str(n), 40) for n in key.values())
            panel.set_title(title, loc="left", fontsize=11)
            panel.set_ylabel(printable(str(target), 24))
            panel.spines[["top", "right"]].set_visible(False)
        legend = {
            label: handle
            for panel in figure.axes
            for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
        }
        figure.legend(legend.values(), legend, loc="outside upper right", ncols=5, frameon=False)
    return figure


def _frame(table: Any) -> pd.DataFrame:
    frame = libraries.to_pandas(table)
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True).infer_objects()


def _column(frame: pd.DataFrame, name: Hashable) -> Hashable:
    alike = [column for column in frame if str(column).strip().lower() == str(name).strip().lower()]
    if name not in frame and not alike:
        listed = printable(", ".join(map(str, frame)), 300)
        raise FleetError(f"There is no column {name!r} to draw. The columns are {listed}.")
    return name if name in frame else alike[0]


def _panels(
    rows: pd.DataFrame, keys: list[Hashable], time: Hashable
) -> Iterator[tuple[dict[Hashable, Any], pd.DataFrame, Hashable]]:
    numbers = [n for n in rows.select_dtypes("floating") if n != time and n not in keys]
    if "is_anomaly" in rows:
        numbers = [n for n in numbers if f"{n}_expected" in rows] or [
            n for n in numbers if n != "score"
        ]
    beside = re.compile(rf"({'|'.join(re.escape(str(n)) for n in numbers)})_(actual|p[0-9_]+)")
    rows = rows.dropna(subset=[time]).copy()
    rows[time] = _times(rows[time])
    for key, series in (
        rows.groupby(keys, dropna=False, sort=False, observed=True) if keys else [((), rows)]
    ):
        for target in numbers:
            if not beside.fullmatch(str(target)) and series[target].notna().any():
                if series[time][series[target].notna()].duplicated().any():
                    raise FleetError("A series has two rows at one time. Name its keys with keys.")
                yield dict(zip(keys, key, strict=True)), series.sort_values(time), target


def _times(column: pd.Series) -> pd.Series:
    """By the local clock, where they have a zone."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    try:
        return pd.to_datetime(column, format="ISO8601").dt.tz_localize(None)
    except (ValueError, TypeError, AttributeError):
        raise FleetError(f"The column {column.name!r} must hold times of one zone.") from None


def _readings(
    past: pd.DataFrame, key: dict[Hashable, Any], ahead: pd.Series, target: Hashable
) -> tuple[pd.Series, pd.Series]:
    for name, value in key.items():
        column = past[_column(past, name)]
        past = past[column.isna() if pd.isna(value) else column == value]
    times = _times(past[_column(past, ahead.name)]).sort_values()
    values = pd.to_numeric(past[_column(past, target)], errors="coerce").astype(float)[times.index]
    before = times[(times < ahead.min()) & values.notna()]
    # By time, and for a short horizon by count.
    since = before.max() - _HORIZONS_OF_HISTORY * (ahead.max() - ahead.min())
    shown = (
        (times >= min(since, before[-48:].min())) & (times <= ahead.max())
        if len(before)
        else times <= ahead.max()
    )
    return times[shown], values[shown]


def _draw(panel: Axes, series: pd.DataFrame, time: Hashable, target: Hashable) -> None:
    times = series[time]
    if (actual := f"{target}_actual") in series:
        panel.plot(times, series[actual].astype(float), **_READINGS)
    marker = "o" if len(series) == 1 else None
    panel.plot(times, series[target].astype(float), color="C0", marker=marker, label="forecast")
    quantile = re.compile(rf"{re.escape(str(target))}_p([0-9]+(?:_[0-9]+)?)")
    found = filter(None, (quantile.fullmatch(str(name)) for name in series))
    levels = sorted((float(match[1].replace("_", ".")), match[0]) for match in found)
    while len(levels) > 1:
        (low, lower), *levels, (high, upper) = levels
        band, label = series[[lower, upper]].to_numpy(float).T, f"p{low:g} to p{high:g}"
        panel.fill_between(times, band[0], band[1], color="C0", alpha=0.2, lw=0, label=label)
    for level, name in levels:
        panel.plot(times, series[name].astype(float), color="C0", ls=":", label=f"p{level:g}")


def _draw_events(panel: Axes, series: pd.DataFrame, time: Hashable, target: Hashable) -> None:
    times, alarms = (
        series[time],
        series["is_anomaly"].astype("boolean").fillna(False).to_numpy(bool),
    )
    panel.plot(times, series[target].astype(float), color="0.35", lw=0.8, label="readings")
    if (expected := f"{target}_expected") in series:
        panel.plot(times, series[expected].astype(float), color="C0", lw=0.8, label="expected")
    for alarm in times[alarms]:
        panel.axvline(alarm, color="C3", lw=1.2, label="alarm", zorder=1)
    for _, event in times.groupby(series["event_start"]) if "event_start" in series else ():
        panel.axvspan(event.min(), event.max(), color="C3", alpha=0.12, lw=0, label="event")
