"""Judges each series of a call against its forecasts, and builds the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....api import ModelFacts, Series
from ....api.call import Call
from ....api.ragged import Counts
from ....wire.frame import NULL, Frame, Texts
from ... import limits
from ...forecast.models import options_for_models, validation_call
from ...quality.status import USUAL_NOTE_BYTES, StatusReport
from ...request.arguments import READING_PARAMETERS, ArgumentReader
from ...request.function import OK, Parameter, Routine
from ...request.invocation import Invocation
from ...request.series import SeriesRows
from ...resample.resampled import GridGroup
from ...resample.resampler import Resampler
from ...resample.row_reader import RowReader
from . import anomalies
from .rolling import HORIZON, History, RollingForecaster

_CONTEXT = 320
# With a forecast, before the first that is judged.
_CALIBRATING_VALUES = 48
# Copies of a step's result, and what scoring holds for each step of one series.
_ARRAYS_OF_RESULTS, _ARRAYS_OF_SCORING = 4, 80


class _Rows(NamedTuple):
    """One series' part of the result."""

    integers: Counts
    """The time, is_anomaly and event_start."""
    doubles: Series
    statuses: list[str]


class FleetDetect:
    parameters: ClassVar[Sequence[Parameter]] = (
        Parameter("model_id", required=True),
        Parameter("since", "TIMESTAMP"),
        Parameter("sensitivity"),
        *READING_PARAMETERS,
    )

    def __init__(
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._arguments = reader = ArgumentReader(invocation)
        self._row_reader = RowReader(reader)
        self._facts = facts = facts_of(model_id := invocation.text("model_id"))
        self._since = invocation.time("since")
        sensitivity = invocation.choice("sensitivity", list(anomalies.THRESHOLDS)) or "medium"
        self._threshold = anomalies.THRESHOLDS[sensitivity]
        context = max(_CONTEXT, facts.min_points)
        options = reader.forecast_options(facts, HORIZON, default_context=context)
        # The rolling forecaster cuts its windows from the history, so the grid needs no future.
        history = replace(options.extent.with_whole_history(options.columns), horizon=1)
        self._resample_options = replace(
            reader.resample_options(history), keeps_grid=True, detecting=True
        )
        self._rolling = RollingForecaster(options, facts, max_horizon)
        model_options = options_for_models(
            invocation.options("model_options"), {model_id: facts}, self.parameters
        )
        check = validation_call(model_id, model_options[model_id], options, facts)
        self.checks: Sequence[Call] = [replace(check, repeats=True)]
        names = [reader.roles.names[target] for target in reader.targets]
        outputs: list[Any] = [(f"{reader.roles.names[reader.roles.time]}", "timestamp")]
        outputs += [(f"{name}{more}", "double") for name in names for more in ("", "_expected")]
        outputs += [("score", "double"), ("is_anomaly", "boolean"), ("event_start", "timestamp")]
        outputs += [("status", "text"), *[("step", "text"), ("note", "text")] * options.details]
        reader.roles.check_result(name for name, _ in outputs)
        self.layout = reader.layout(
            outputs,
            result_rows=2,
            result_rows_per_row=1,
            result_text_bytes=len(OK) + USUAL_NOTE_BYTES * options.details,
            calls_per_series=HORIZON,
            # With a fill, a few rows can make the longest history.
            most_series=max(
                1, limits.MAX_REPLY_VALUES // len(outputs) // self._resample_options.extent.context
            )
            if self._resample_options.filled
            else limits.MAX_SERIES,
            most_rows=limits.MAX_REPLY_VALUES // len(outputs),
        )

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        fleet = self._row_reader.allocate(rows)
        options = self._resample_options
        resampler = Resampler(
            fleet, options, StatusReport(rows.series, options.columns, options.details)
        )
        steps = rows.series * options.extent.context if options.filled else int(rows.offsets[-1])
        numbers = _ARRAYS_OF_RESULTS * steps * len(self.layout.outputs)
        numbers += _ARRAYS_OF_SCORING * min(steps, options.extent.context)
        held = (
            fleet.values.nbytes
            + resampler.working_bytes
            + self._rolling.working_bytes
            + 8 * numbers
        )
        return held, self._steps(rows, fleet, resampler)

    def _steps(
        self, rows: Frame, fleet: SeriesRows, resampler: Resampler
    ) -> Routine[tuple[Frame, Mapping[int, str]]]:
        report, judged = resampler.report, dict[int, _Rows | None]()
        yield from self._row_reader.read(rows, fleet, report)
        for group in resampler.groups():
            yield None
            if group:
                for member, series in enumerate(group.resampled.ids.tolist()):
                    judged[series] = yield from self._judge(group, member, report)
        failures, parts = report.statuses(), []
        for series in range(rows.series):
            if not (part := judged.get(series)) or (series in failures and not part.statuses):
                last = rows.integers[0, slice(*rows.offsets[series : series + 2])].max(initial=NULL)
                nothing = np.full((2 * self._resample_options.columns.targets + 1, 1), np.nan)
                part = _Rows(np.array([[last], [NULL], [NULL]]), nothing, [OK])
            if series in failures:
                part = part._replace(statuses=[failures[series]] * len(part.statuses))
            elif reason := next((status for status in part.statuses if status != OK), None):
                failures[series] = reason
            parts.append(part)
        head = report.reply_head(failures, self._arguments.stops_on_error)
        head["anomalous"] = [n for n, part in enumerate(parts) if (part.integers[1] == 1).any()]
        return self._result(parts, resampler, head), failures

    def _judge(self, group: GridGroup, member: int, report: StatusReport) -> Routine[_Rows | None]:
        """None for a series that has failed."""
        resampled, most = group.resampled, self._resample_options.extent.context
        series = int(resampled.ids[member])
        if resampled.starts[member] - resampled.begins[member] > most:
            advice = "Select less history, or set a longer output_interval."
            report.fail(series, f"The series spans more than {most:,} steps. {advice}")
        if report.failed[:, series].all():
            return None
        until = self._since if self._resample_options.start is None else None
        history = History.from_group(group, member, report.failed[:, series], until)
        needed, counts = self._rolling.first_step + _CALIBRATING_VALUES, history.has_value.cumsum()
        calibrated = counts - history.has_value >= needed
        wanted = history.times >= (NULL if self._since is None else self._since)
        if not calibrated.any():
            reason = f"The series needs more than {needed} values, but has {counts[-1:].sum()}."
            report.fail(series, reason)
            return None
        expected, reasons = yield from self._rolling.expected(
            history, resampled, member, self.checks[0]
        )
        scores = np.zeros((3, len(history.times)))
        for actual, forecast in zip(history.values, expected, strict=True):
            surprise = yield from anomalies.surprise(actual, forecast, history.windows)
            scores = np.fmax(scores, [*surprise, anomalies.silence(actual)])
        began = anomalies.event_starts(*((scores >= self._threshold) & calibrated))
        steps = np.arange(len(began))
        # A silence has a row where it raises its alarm, and at the end if it lasts until then.
        shown = history.has_value | (began == steps) | (steps == steps[-1])
        at, times = np.flatnonzero(shown & calibrated & wanted), history.times
        integers = [times[at], began[at] == at, np.where(began[at] < 0, NULL, times[began[at]])]
        columns = [row[at] for pair in zip(history.values, expected, strict=True) for row in pair]
        statuses = [reasons.get(n, OK) if history.has_value[n] else OK for n in at.tolist()]
        return _Rows(np.array(integers), np.array([*columns, scores.max(axis=0)[at]]), statuses)

    def _result(self, parts: list[_Rows], resampler: Resampler, head: Any) -> Frame:
        counts = np.array([len(part.statuses) for part in parts], np.int64)
        runs = [
            (status, len([*rows]))
            for part in parts
            for status, rows in itertools.groupby(part.statuses)
        ]
        texts = [Texts.from_runs([status for status, _ in runs], [count for _, count in runs])]
        if self._resample_options.details:
            some, notes = np.flatnonzero(counts).tolist(), resampler.report.notes()
            texts.append(Texts.from_runs(map(resampler.step_texts.get, some), counts[some]))
            texts.append(Texts.from_runs((notes[n] for n in some), counts[some]))
        integers = np.hstack([np.empty((3, 0), np.int64), *(part.integers for part in parts)])
        doubles = np.hstack(
            [
                np.empty((2 * self._resample_options.columns.targets + 1, 0)),
                *(part.doubles for part in parts),
            ]
        )
        return Frame(np.append(0, np.cumsum(counts)), integers, doubles, texts, head)
