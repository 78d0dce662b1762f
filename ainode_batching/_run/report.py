"""One HTML page about a run, which needs no other file."""

from __future__ import annotations

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from iotdb.ainode.core.inference.fleet.function import OK
from iotdb.ainode.core.inference.fleet.functions import fleet_functions

from .._client.error import FleetError
from .._client.picture import plot
from .database import SqlFailure
from .devices import key_text
from .job import FleetJob
from .runner import Runner
from .totals import NO_ROWS, StatusCount

_PICTURES = 3
_LONG_AGO = "1970-01-01T00:00:00+00:00"
_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{name}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 60em;
  margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
.verdict {{ padding: .6em 1em; border-left: 5px solid #2a7d3f; background: #eef7f0 }}
.bad {{ border-color: #b3261e; background: #fcefee }}
dl {{ display: flex; flex-wrap: wrap; gap: 1em 2.5em }}
dt, small {{ color: #666 }}
dd {{ margin: 0; font-size: 1.6em }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: left; vertical-align: top; padding: .4em .8em;
  border-bottom: 1px solid #ddd }}
th:first-child, td:first-child {{ text-align: right; white-space: nowrap }}
td:last-child {{ font: 14px/1.7 monospace; width: 35% }}
pre {{ background: #f5f5f5; padding: 1em; overflow-x: auto; font-size: 14px }}
img {{ width: 100% }}
</style>
<h1>{name}</h1>
<p class="verdict {bad}">{verdict}</p>
<dl>{counts}</dl>
<p><small>{about}</small></p>
<h2>Failures</h2>
{failures}
<h2>Some series</h2>
{pictures}
<h2>The statement</h2>
<pre>{statement}</pre>
</html>
"""


def write_report(
    file: Path, job: FleetJob, runner: Runner, seconds: float, verdict: str, good: bool
) -> None:
    totals, devices = runner.totals, len(job.devices)
    counts = {
        "Series ok": f"{totals.of(OK).count:,}",
        "Failed": f"{totals.not_ok - totals.of(NO_ROWS).count:,}",
        "Devices with no rows": f"{totals.of(NO_ROWS).count:,}",
        **({"With an anomaly": f"{totals.anomalous.count:,}"} if totals.anomalous.count else {}),
        "In doubt": f"{totals.doubtful:,}",
        "Time taken": f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min",
    }
    about = (
        f"As of {runner.now}. {runner.done:,} of {devices:,} devices are done, "
        f"in {runner.slices:,} slices. {runner.repeats:,} statements failed on the way."
    )
    if runner.done_before:
        about += f" The time is this start's; earlier ones did {runner.done_before:,} devices."
    page = _PAGE.format(
        name=escape(job.name),
        bad="" if good else "bad",
        verdict=escape(verdict),
        counts="".join(f"<div><dt>{what}<dd>{count}</div>" for what, count in counts.items()),
        about=escape(about),
        failures=_failures(totals.failures, job),
        pictures="\n".join(_pictures(job, runner)) or "<p>There is nothing to draw.</p>",
        statement=escape(job.statement.text.strip()),
    )
    file.write_text(page, "utf-8", "replace")


def _failures(failures: list[StatusCount], job: FleetJob) -> str:
    rows = "".join(
        f"<tr><td>{each.count:,}<td>{escape(each.status)}"
        f"<td>{'<br>'.join(escape(key_text(key)) for key in each.examples)}\n"
        for each in failures
    )
    head = f"<tr><th>Count<th>Reason<th>Examples of ({escape(', '.join(job.keys))})\n"
    return f"<table>{head}{rows}</table>" if rows else "<p>None.</p>"


def _pictures(job: FleetJob, runner: Runner) -> Iterator[str]:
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
            yield f"<p>No picture: {escape(str(error))}</p>"
            return
        described = escape(job.devices.name(device))
        yield f'<img alt="{described}" src="data:image/svg+xml;base64,{svg}">'


def _history(job: FleetJob, device: range, now: str) -> pd.DataFrame | None:
    """From a backtest, which has it as the model read it: as a counter's use, or as sums."""
    takes = {each.name for each in fleet_functions()[job.statement.function].parameters}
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
