"""Draws a fleet function's result."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from iotdb.ainode.core.inference.api.errors import printable

from . import libraries
from .error import FleetError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS = 50
# The history that is drawn is this many times as long as the forecast, but at least so many rows.
_HORIZONS_OF_HISTORY = 4
_MIN_HISTORY_ROWS = 48
_MATPLOTLIB_SETTINGS: dict[Any, Any] = {
    # A key may hold dollar signs, which would otherwise start a formula.
    "text.parse_math": False,
    "date.converter": "concise",
    "axes.formatter.useoffset": False,
}
_READINGS_STYLE: dict[str, Any] = {
    "color": "0.35",
    "lw": 0.8,
    "marker": ".",
    "ms": 3,
    "label": "readings",
}


class _Panel(NamedTuple):
    """One target of one series."""

    key: dict[Hashable, Any]
    rows: pd.DataFrame
    target: Hashable


def plot(
    result: Any,
    history: Any = None,
    *,
    keys: str | Iterable[Hashable] | None = None,
    timecol: Hashable | None = None,
    most: int = 4,
) -> Figure:
    """Draw the first series of a result, with their quantile bands or their anomalies.

    It needs matplotlib. For example: `plot(result, frame).savefig("forecast.png")`.

    Args:
        result: What `fleet_forecast` or `fleet_detect` returned, or the rows of a table that
            stores such a result.
        history: The data that was forecast. Its latest rows are drawn before each forecast.
            Leave it out if the result is in other units, as with `counter`.
        keys: The columns that tell series apart. By default, those before the time column.
        timecol: The time column, by default `time`.
        most: The most panels to draw, from 1 to 50. A panel is one target of one series.
            Series that failed are left out.

    Returns:
        A matplotlib Figure.

    Raises:
        FleetError: A column is missing, or there is nothing to draw.
    """
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise FleetError("Pictures need matplotlib. Install it: pip install matplotlib") from None
    if not 1 <= most <= _MAX_PANELS:
        raise FleetError(f"most must be from 1 to {_MAX_PANELS}, not {most}.")
    rows = _to_flat_frame(result)
    time = _find_column(rows, "time" if timecol is None else timecol)
    if keys is None:
        keys = rows.columns[: rows.columns.get_loc(time)]
    if isinstance(keys, str):
        keys = keys.split(",")
    key_names = [_find_column(rows, key) for key in keys]
    panels = list(itertools.islice(_panels(rows, key_names, time), most))
    if not panels:
        raise FleetError("The result has no values to draw. Its status says why a series failed.")
    history_rows = None if history is None else _to_flat_frame(history)
    with rc_context(_MATPLOTLIB_SETTINGS):
        figure = Figure(figsize=(9, 0.4 + 2 * len(panels)), layout="constrained")
        all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, panel in zip(all_axes, panels, strict=True):
            _draw_panel(axes, panel, time, history_rows)
        _add_legend(figure)
    return figure


def _draw_panel(
    axes: Axes, panel: _Panel, time: Hashable, history_rows: pd.DataFrame | None
) -> None:
    if history_rows is not None:
        times, values = _recent_readings(history_rows, panel.key, panel.rows[time], panel.target)
        axes.plot(times, values, **_READINGS_STYLE)
    if "is_anomaly" in panel.rows:
        _draw_events(axes, panel.rows, time, panel.target)
    else:
        _draw_forecast(axes, panel.rows, time, panel.target)
    title = ", ".join(
        "NULL" if pd.isna(value) else printable(str(value), 40) for value in panel.key.values()
    )
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_ylabel(printable(str(panel.target), 24))
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(figure: Figure) -> None:
    """Add one legend for all panels, which has each label once."""
    handle_by_label: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        handle_by_label.update(zip(labels, handles, strict=True))
    figure.legend(
        handle_by_label.values(), handle_by_label, loc="outside upper right", ncols=5, frameon=False
    )


def _to_flat_frame(table: Any) -> pd.DataFrame:
    """Convert a table to pandas, with the named levels of its index as columns."""
    frame = libraries.to_pandas(table)
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    if levels:
        frame = frame.reset_index(levels)
    return frame.reset_index(drop=True).infer_objects()


def _find_column(frame: pd.DataFrame, name: Hashable) -> Hashable:
    """Return the column of this name, or else one that differs only in case and outer spaces."""
    if name in frame:
        return name
    for column in frame:
        if str(column).strip().lower() == str(name).strip().lower():
            return column
    listed = printable(", ".join(map(str, frame)), 300)
    raise FleetError(f"There is no column {name!r} to draw. The columns are {listed}.")


def _panels(rows: pd.DataFrame, keys: list[Hashable], time: Hashable) -> Iterator[_Panel]:
    """Yield a panel for each target of each series that has values."""
    targets = _find_targets(rows, keys, time)
    rows = rows.dropna(subset=[time]).copy()
    rows[time] = _local_times(rows[time])
    groups = rows.groupby(keys, dropna=False, sort=False, observed=True) if keys else [((), rows)]
    for key, series in groups:
        for target in targets:
            times = series[time][series[target].notna()]
            if times.empty:
                continue
            if times.duplicated().any():
                raise FleetError(
                    "A series has two rows at one time. Name its keys in the argument `keys`."
                )
            yield _Panel(dict(zip(keys, key, strict=True)), series.sort_values(time), target)


def _find_targets(rows: pd.DataFrame, keys: list[Hashable], time: Hashable) -> list[Hashable]:
    """Return the result's targets, without the columns that go with them, such as quantiles."""
    names = [name for name in rows.select_dtypes("floating") if name != time and name not in keys]
    if "is_anomaly" in rows:
        with_expected = [name for name in names if f"{name}_expected" in rows]
        names = with_expected or [name for name in names if name != "score"]
    any_name = "|".join(re.escape(str(name)) for name in names)
    companion = re.compile(rf"({any_name})_(actual|p[0-9_]+)")
    return [name for name in names if not companion.fullmatch(str(name))]


def _local_times(column: pd.Series) -> pd.Series:
    """Return times as numbers, or as datetimes on the local clock without their zone."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    try:
        return pd.to_datetime(column, format="ISO8601").dt.tz_localize(None)
    except (ValueError, TypeError, AttributeError):
        raise FleetError(
            f"The column {column.name!r} must hold times of one zone. "
            "Convert it with pandas.to_datetime."
        ) from None


def _recent_readings(
    history_rows: pd.DataFrame, key: dict[Hashable, Any], result_times: pd.Series, target: Hashable
) -> tuple[pd.Series, pd.Series]:
    """Return the times and values of one series' history that are drawn with its result."""
    for name, value in key.items():
        column = history_rows[_find_column(history_rows, name)]
        history_rows = history_rows[column.isna() if pd.isna(value) else column == value]
    times = _local_times(history_rows[_find_column(history_rows, result_times.name)]).sort_values()
    values = pd.to_numeric(
        history_rows[_find_column(history_rows, target)], errors="coerce"
    ).astype(float)[times.index]
    before = times[(times < result_times.min()) & values.notna()]
    shown = times <= result_times.max()
    if len(before):
        horizon = result_times.max() - result_times.min()
        start_by_time = before.max() - _HORIZONS_OF_HISTORY * horizon
        start_by_count = before[-_MIN_HISTORY_ROWS:].min()
        shown &= times >= min(start_by_time, start_by_count)
    return times[shown], values[shown]


def _draw_forecast(axes: Axes, series: pd.DataFrame, time: Hashable, target: Hashable) -> None:
    times = series[time]
    actual = f"{target}_actual"
    if actual in series:
        axes.plot(times, series[actual].astype(float), **_READINGS_STYLE)
    marker = "o" if len(series) == 1 else None
    axes.plot(times, series[target].astype(float), color="C0", marker=marker, label="forecast")
    # Quantiles pair up as bands from the outside in. One that is left over becomes a line.
    quantiles = _quantile_columns(series, target)
    while len(quantiles) > 1:
        low_level, low_column = quantiles.pop(0)
        high_level, high_column = quantiles.pop()
        low, high = series[[low_column, high_column]].to_numpy(float).T
        label = f"p{low_level:g} to p{high_level:g}"
        axes.fill_between(times, low, high, color="C0", alpha=0.2, lw=0, label=label)
    for level, column in quantiles:
        axes.plot(times, series[column].astype(float), color="C0", ls=":", label=f"p{level:g}")


def _quantile_columns(series: pd.DataFrame, target: Hashable) -> list[tuple[float, str]]:
    """Return the percent level and the column of each of a target's quantiles, lowest first."""
    pattern = re.compile(rf"{re.escape(str(target))}_p([0-9]+(?:_[0-9]+)?)")
    quantiles = []
    for name in series:
        if match := pattern.fullmatch(str(name)):
            quantiles.append((float(match[1].replace("_", ".")), match[0]))
    return sorted(quantiles)


def _draw_events(axes: Axes, series: pd.DataFrame, time: Hashable, target: Hashable) -> None:
    times = series[time]
    axes.plot(times, series[target].astype(float), color="0.35", lw=0.8, label="readings")
    expected = f"{target}_expected"
    if expected in series:
        axes.plot(times, series[expected].astype(float), color="C0", lw=0.8, label="expected")
    is_alarm = series["is_anomaly"].astype("boolean").fillna(False).to_numpy(bool)
    for alarm in times[is_alarm]:
        axes.axvline(alarm, color="C3", lw=1.2, label="alarm", zorder=1)
    if "event_start" in series:
        for _, event in times.groupby(series["event_start"]):
            axes.axvspan(event.min(), event.max(), color="C3", alpha=0.12, lw=0, label="event")
