"""One HTML page about a run, which needs no other file."""

from __future__ import annotations

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from iotdb.ainode.core.inference.fleet.functions import fleet_functions
from iotdb.ainode.core.inference.fleet.request.function import OK

from .._client.error import FleetError
from .._client.picture import plot
from .database import SqlFailure
from .devices import key_text
from .job import FleetJob
from .runner import Runner
from .totals import NO_ROWS

_PICTURES = 3
_LONG_AGO = "1970-01-01T00:00:00+00:00"


class _Picture(NamedTuple):
    device: str
    svg_base64: str = ""
    error: str = ""
    """Why it could not be drawn."""


def write_report(
    file: Path, job: FleetJob, runner: Runner, seconds: float, verdict: str, good: bool
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["thousands"] = "{:,}".format
    templates.filters["key_text"] = key_text
    page = templates.get_template("report.html.jinja").render(
        job=job,
        runner=runner,
        totals=runner.totals,
        ok_series=runner.totals.of(OK).count,
        empty_devices=runner.totals.of(NO_ROWS).count,
        time_taken=f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min",
        verdict=verdict,
        good=good,
        pictures=list(_pictures(job, runner)),
    )
    file.write_text(page, "utf-8", "replace")


def _pictures(job: FleetJob, runner: Runner) -> Iterator[_Picture]:
    """The function runs again for a few devices, since the statement may have stored anything."""
    examples = map(
        job.device_of, [*runner.totals.anomalous.examples, *runner.totals.of(OK).examples]
    )
    # An event is best seen beside what came before it.
    whole = {"since": _LONG_AGO} if "since" in job.statement.arguments else {}
    for device in [*dict.fromkeys(filter(None, examples))][:_PICTURES]:
        try:
            result = _select(job, device, runner.now, whole)
            times = [
                name for name in result if pd.api.types.infer_dtype(result[name]) == "datetime64"
            ]
            if not (timecol := next((name for name in times if name not in job.keys), None)):
                return
            history = _history(job, device, runner.now)
            svg = _svg(plot(result, history, keys=job.keys, timecol=timecol, most=2))
        except (SqlFailure, FleetError) as error:
            yield _Picture(job.devices.name(device), error=str(error))
            return
        yield _Picture(job.devices.name(device), svg)


def _history(job: FleetJob, device: range, now: str) -> pd.DataFrame | None:
    """From a backtest, which has it as the model read it: as a counter's use, or as sums."""
    function = fleet_functions()[job.statement.function]
    takes = {parameter.name for parameter in function.parameters}
    for windows in ("4", "1") if "backtest" in takes - job.statement.arguments.keys() else ():
        with contextlib.suppress(SqlFailure):
            past = _select(job, device, now, {"backtest": windows})
            if (past["status"] == OK).any():
                actual = {n.removesuffix("_actual"): past[n] for n in past if n.endswith("_actual")}
                return past.assign(**actual)
    return None


def _select(job: FleetJob, device: range, now: str, more: Mapping[str, str]) -> pd.DataFrame:
    sql = job.statement.select(job.devices.condition(device), now, more)
    return job.database.query(sql).infer_objects()


def _svg(figure: Any) -> str:
    from matplotlib import rc_context

    # The browser draws the text, and has fonts for any key.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(image := io.BytesIO(), format="svg")
    return base64.b64encode(image.getvalue()).decode()
