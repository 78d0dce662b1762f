"""One HTML page about a run, which needs no other file."""

from __future__ import annotations

import uuid
from pathlib import Path

import jinja2

from iotdb.ainode.core.inference.fleet.functions.evaluate import BASELINE
from iotdb.ainode.core.inference.fleet.request.function import OK
from iotdb.ainode.core.inference.store.durable import replace_through_draft

from .devices import key_text
from .job import FleetJob
from .report_pictures import draw_pictures
from .report_values import Outcome, alarm_time, number_text, score_rows
from .runner import Runner
from .totals import NO_ROWS

_SHOWN_IN_MINUTES_FROM_S = 120


def write_report(file: Path, job: FleetJob, runner: Runner, outcome: Outcome) -> None:
    """Write the page whole, or leave the file as it was. Raises OSError."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["thousands"] = "{:,}".format
    templates.filters["key_text"] = key_text
    templates.filters["number"] = number_text
    templates.filters["alarm_time"] = alarm_time
    totals = runner.totals
    page = templates.get_template("report_page.html.jinja").render(
        job=job,
        runner=runner,
        outcome=outcome,
        totals=totals,
        findings=totals.findings,
        ok_series=totals.with_status(OK).count,
        empty_devices=totals.with_status(NO_ROWS).count,
        time_taken=_duration_text(outcome.seconds),
        scores=score_rows(totals.findings),
        baseline=BASELINE,
        pictures=draw_pictures(job, runner.now, totals),
    )
    _save(file, page.encode(errors="replace"))


def _duration_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < _SHOWN_IN_MINUTES_FROM_S else f"{seconds / 60:,.0f} min"


def _save(file: Path, page: bytes) -> None:
    if file.exists() and not file.is_file():
        # A pipe or a device, such as /dev/stdout, must stay what it is.
        file.write_bytes(page)
        return
    # If it is a link, the link stays and its target is replaced.
    file = file.resolve()
    # The folder is the user's, so a fixed name could belong to their file or to another run.
    replace_through_draft(file, file.with_name(f".{uuid.uuid4().hex}.draft"), page)
