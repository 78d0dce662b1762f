"""The pictures in a run's report.

A statement may store anything, or nothing. So the function runs again for each series that is
drawn. A series that failed or is in doubt is drawn from its readings, where the cause lies.
"""

from __future__ import annotations

import base64
import contextlib
import importlib.util
import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from iotdb.ainode.core.inference.api.errors import describe, printable
from iotdb.ainode.core.inference.fleet.functions import fleet_functions
from iotdb.ainode.core.inference.fleet.request.function import OK

from .._client.error import FleetError
from .._client.picture import plot
from .devices import key_text
from .failures import Cause, SqlFailure
from .job import FleetJob
from .totals import NO_ROWS, Totals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURES_IN_A_SECTION = 3
_PANELS_IN_A_PICTURE = 2
_MAX_READINGS = 5000
_WIDE_INCHES = 9.0
_NARROW_INCHES = 4.2
_LONG_AGO = "1970-01-01T00:00:00+00:00"

_STYLE: Any = {
    # The browser draws the text, and has fonts for any name.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "date.converter": "concise",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 10),
}

_Key = Sequence[str | None]


class Picture(NamedTuple):
    """One series, as Base64 of SVG for a wide screen and for a narrow one."""

    series: str
    caption: str
    wide_svg: str = ""
    narrow_svg: str = ""
    error: str = ""
    """Why it could not be drawn."""


def draw_pictures(job: FleetJob, now: str, totals: Totals) -> dict[str, list[Picture]]:
    """Return the pictures for each section of the report."""
    artist = _Artist(job, now)
    findings = totals.findings
    failures = [failure for failure in totals.failures if failure.status != NO_ROWS]
    # A status may quote the numbers of its first example, so only that one gets it as a caption.
    failed = [
        (failure.examples[place], "" if place else failure.status)
        for place in range(_PICTURES_IN_A_SECTION)
        for failure in failures
        if place < len(failure.examples)
    ]
    hard = [(series.key, "") for series in findings.hard_series]
    alarmed = [(alarm.key, "") for alarm in findings.alarms]
    named = {tuple(key) for key, _ in [*findings.doubts, *alarmed]}
    usual = [(key, "") for key in totals.with_status(OK).examples if tuple(key) not in named]
    has_alarms_or_scores = findings.alarms or findings.score_sums
    return {
        "alarms": artist.draw(artist.result, alarmed),
        "failures": artist.draw(artist.readings, failed),
        "doubts": artist.draw(artist.readings, findings.doubts),
        "hard": artist.draw(artist.readings, hard),
        "usual": [] if has_alarms_or_scores else artist.draw(artist.result, usual),
    }


class _Artist:
    """Reads single series from IoTDB, and draws them."""

    def __init__(self, job: FleetJob, now: str) -> None:
        self._job = job
        self._now = now
        self._obstacle = ""
        """Why no more pictures can be drawn."""
        if not importlib.util.find_spec("matplotlib"):
            self._obstacle = "Pictures need matplotlib: pip install matplotlib"

    def draw(
        self, make_figure: Callable[[_Key], Figure], captions: Iterable[tuple[_Key, str]]
    ) -> list[Picture]:
        """Draw the first few distinct series. A picture that fails says why."""
        distinct = {tuple(key): caption for key, caption in captions if self._job.device_of(key)}
        pictures = []
        for key, caption in itertools.islice(distinct.items(), _PICTURES_IN_A_SECTION):
            pictures.append(self._picture(make_figure, key, caption))
            if self._obstacle:
                break
        return pictures

    def result(self, key: _Key) -> Figure:
        """Draw what the function gives for a series: its forecast, or its events."""
        # An event is best seen beside what came before it.
        from_the_start = {"since": _LONG_AGO} if "since" in self._job.statement.arguments else {}
        result = self._call(key, from_the_start)
        return plot(
            result,
            self._history(key),
            keys=self._job.keys,
            timecol=self._time_column(result),
            most=_PANELS_IN_A_PICTURE,
        )

    def readings(self, key: _Key) -> Figure:
        """Draw the rows that the function was given, as they are."""
        from matplotlib.figure import Figure

        sql = self._job.statement.select_data(self._condition(key), self._now, _MAX_READINGS)
        rows = self._rows_of(key, sql)
        columns = self._value_columns(rows)[:_PANELS_IN_A_PICTURE]
        if rows.empty or not columns:
            raise FleetError("The series has no numbers to draw.")
        times = pd.to_datetime(rows[self._time_column(rows)]).dt.tz_localize(None)
        figure = Figure(figsize=(_WIDE_INCHES, 1.9 * len(columns)), layout="constrained")
        panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
        for panel, column in zip(panels, columns, strict=True):
            values = rows[column].astype(float)
            # A line would hide the gaps, which are often the cause.
            panel.plot(times, values, ".", color="0.25", markersize=3 if len(rows) > 50 else 8)
            panel.set_ylabel(printable(column, 24))
            panel.spines[["top", "right"]].set_visible(False)
        # A silence shows as the space up to the run's instant.
        instant = pd.Timestamp(self._now).to_pydatetime().astimezone().replace(tzinfo=None)
        for panel in panels:
            line = panel.axvline(instant, color="C0", linestyle=":")
        # By itself, matplotlib would put a lone reading on an axis of four years.
        first = min(times.min(), instant)
        last = max(times.max(), instant)
        margin = max((last - first) / 30, pd.Timedelta(minutes=1))
        panels[0].set_xlim(first - margin, last + margin)
        figure.legend([line], ["this run"], loc="outside upper right", frameon=False)
        return figure

    def _picture(self, make_figure: Callable[[_Key], Figure], key: _Key, caption: str) -> Picture:
        picture = Picture(key_text(key), caption)
        if self._obstacle:
            return picture._replace(error=self._obstacle)
        try:
            from matplotlib import rc_context

            with rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
                figure = make_figure(key)
                wide_svg = _svg(figure, _WIDE_INCHES)
                return picture._replace(wide_svg=wide_svg, narrow_svg=_svg(figure, _NARROW_INCHES))
        except (SqlFailure, FleetError) as error:
            if isinstance(error, SqlFailure) and _would_wait_again(error):
                self._obstacle = str(error)
            return picture._replace(error=str(error))
        except Exception as error:
            # Neither odd values nor matplotlib's cache on a full disk may cost the report.
            return picture._replace(error=describe(error))

    def _history(self, key: _Key) -> pd.DataFrame | None:
        """Return the past as the model read it, such as a counter's use, from a backtest."""
        statement = self._job.statement
        parameters = {
            parameter.name for parameter in fleet_functions()[statement.function].parameters
        }
        if "backtest" not in parameters or "backtest" in statement.arguments:
            return None
        for windows in ("4", "1"):
            with contextlib.suppress(SqlFailure):
                past = self._call(key, {"backtest": windows})
                if (past["status"] == OK).any():
                    actual = [name for name in past if name.endswith("_actual")]
                    return past.assign(
                        **{name.removesuffix("_actual"): past[name] for name in actual}
                    )
        return None

    def _call(self, key: _Key, arguments: Mapping[str, str]) -> pd.DataFrame:
        condition = self._condition(key)
        statement = self._job.covariates.statement_for(condition, self._now)
        return self._rows_of(key, statement.select(condition, self._now, arguments))

    def _condition(self, key: _Key) -> str:
        return self._job.devices.condition(self._job.device_of(key))

    def _rows_of(self, key: _Key, sql: str) -> pd.DataFrame:
        """Run a query for a device, and keep one series' rows if the device has several."""
        rows = self._job.database.query(sql).infer_objects()
        for name, value in zip(self._job.keys, key, strict=False):
            if name in rows and (is_wanted := rows[name].astype(str) == value).any():
                rows = rows[is_wanted]
        return rows

    def _time_column(self, rows: pd.DataFrame) -> str:
        for name in rows.columns.drop(self._job.keys, errors="ignore"):
            if pd.api.types.infer_dtype(rows[name]) in ("datetime64", "datetime"):
                return str(name)
        raise FleetError("The series has no times to draw.")

    def _value_columns(self, rows: pd.DataFrame) -> list[str]:
        """Return the columns of numbers: only the targets, if the statement names them."""
        numbers = rows.drop(columns=self._job.keys, errors="ignore").select_dtypes(
            ["number", "bool"]
        )
        listed = self._job.statement.argument_text("targets").strip("'").lower().split(",")
        targets = {name.strip(' "') for name in listed}
        return [name for name in numbers if name.lower() in targets] or list(numbers)


def _would_wait_again(failure: SqlFailure) -> bool:
    """Whether IoTDB or the node is in trouble, so that each further picture would be as slow."""
    return failure.cause not in (Cause.FINAL, Cause.VALUE)


def _svg(figure: Figure, width_inches: float) -> str:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    figure.set_figwidth(width_inches)
    for panel in figure.axes:
        # The caption names the series.
        panel.set_title("", loc="left")
        # One label for each inch keeps them apart.
        locator = AutoDateLocator(minticks=2, maxticks=round(width_inches) + 1)
        panel.xaxis.set_major_locator(locator)
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    image = io.BytesIO()
    figure.savefig(image, format="svg", bbox_inches="tight")
    return base64.b64encode(image.getvalue()).decode()
