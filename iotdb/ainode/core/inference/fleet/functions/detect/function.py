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
from ...forecast.models import check_of, note_ignored_options
from ...quality.status import USUAL_NOTE_BYTES, Report
from ...request.arguments import READING_PARAMETERS, FleetReader
from ...request.function import OK, Layout, Parameter, Routine
from ...request.invocation import Invocation
from ...request.series import Fleet, Placed
from ...resample.resampler import Grids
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
        self._reader = reader = FleetReader(invocation)
        self._facts = facts = facts_of(model_id := invocation.text("model_id"))
        self._since = invocation.time("since")
        sensitivity = invocation.choice("sensitivity", list(anomalies.THRESHOLDS)) or "medium"
        self._threshold = anomalies.THRESHOLDS[sensitivity]
        given = replace(reader.arguments(facts, max(_CONTEXT, facts.min_points)), own_times=True)
        self._whole = given.whole_history(HORIZON)
        self._rolling = RollingForecaster(given, facts, max_horizon)
        check = check_of(model_id, reader.options(facts), given, facts, HORIZON)
        self.checks: Sequence[Call] = [replace(check, repeats=True)]
        names = [reader.roles.names[target] for target in reader.targets]
        outputs: list[Any] = [(f"{reader.roles.names[reader.roles.time]}", "timestamp")]
        outputs += [(f"{name}{more}", "double") for name in names for more in ("", "_expected")]
        outputs += [("score", "double"), ("is_anomaly", "boolean"), ("event_start", "timestamp")]
        outputs += [("status", "text"), *[("step", "text"), ("note", "text")] * given.details]
        reader.roles.check_result(name for name, _ in outputs)
        self.layout = Layout(
            reader.roles.keys,
            reader.roles.time,
            reader.doubles,
            reader.texts,
            outputs,
            result_rows=2,
            result_rows_per_row=1,
            result_text_bytes=len(OK) + USUAL_NOTE_BYTES * given.details,
            null_texts=reader.null_texts,
            calls_per_series=HORIZON,
            # With a fill, a few rows can make the longest history.
            most_series=max(1, limits.MAX_REPLY_VALUES // len(outputs) // self._whole.context)
            if given.filled
            else limits.MAX_SERIES,
            most_rows=limits.MAX_REPLY_VALUES // len(outputs),
        )

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        fleet, whole = self._reader.fleet(rows, self._whole), self._whole
        grids = Grids(fleet, 1, Report(rows.series, whole))
        steps = rows.series * whole.context if whole.filled else int(rows.offsets[-1])
        numbers = _ARRAYS_OF_RESULTS * steps * len(self.layout.outputs)
        numbers += _ARRAYS_OF_SCORING * min(steps, whole.context)
        held = fleet.values.nbytes + grids.working_bytes + self._rolling.working_bytes + 8 * numbers
        return held, self._steps(rows, fleet, grids)

    def _steps(
        self, rows: Frame, fleet: Fleet, grids: Grids
    ) -> Routine[tuple[Frame, Mapping[int, str]]]:
        report, judged = grids.report, dict[int, _Rows | None]()
        yield from self._reader.read(rows, fleet, report)
        note_ignored_options(self.checks[0], self._facts, report)
        for piece in grids.pieces():
            yield None
            if piece:
                for member, series in enumerate(piece.gridded.series.tolist()):
                    judged[series] = yield from self._judge(piece, member, report)
        failures, parts = report.statuses(), []
        for series in range(rows.series):
            if not (part := judged.get(series)) or (series in failures and not part.statuses):
                last = rows.integers[0, slice(*rows.offsets[series : series + 2])].max(initial=NULL)
                nothing = np.full((2 * self._whole.targets + 1, 1), np.nan)
                part = _Rows(np.array([[last], [NULL], [NULL]]), nothing, [OK])
            if series in failures:
                part = part._replace(statuses=[failures[series]] * len(part.statuses))
            elif reason := next((each for each in part.statuses if each != OK), None):
                failures[series] = reason
            parts.append(part)
        head = self._reader.head(report, failures)
        head["anomalous"] = [n for n, part in enumerate(parts) if (part.integers[1] == 1).any()]
        return self._result(parts, grids, head), failures

    def _judge(self, piece: Placed, member: int, report: Report) -> Routine[_Rows | None]:
        """None for a series that has failed."""
        gridded, most = piece.gridded, self._whole.context
        series = int(gridded.series[member])
        if gridded.starts[member] - gridded.begins[member] > most:
            advice = "Select less history, or set a longer output_interval."
            report.fail(series, f"The series spans more than {most:,} steps. {advice}")
        if report.failed[:, series].all():
            return None
        history = History.of(piece, member, report.failed[:, series])
        needed, counts = self._rolling.first_step + _CALIBRATING_VALUES, history.has_value.cumsum()
        calibrated = counts - history.has_value >= needed
        wanted = history.times >= (NULL if self._since is None else self._since)
        if not calibrated.any():
            has = history.has_value.sum()
            report.fail(
                series, f"The series has {has} values, and its first {needed} only calibrate."
            )
            return None
        if not wanted.any() and self._whole.start is None:
            advice = "To judge a silence, give output_start_time, such as now()."
            report.fail(series, f"The series has no value from since on. {advice}")
            return None
        expected, reasons = yield from self._rolling.expected(
            history, gridded, member, self.checks[0]
        )
        scores = np.zeros((3, len(history.times)))
        for actual, own in zip(history.values, expected, strict=True):
            surprise = yield from anomalies.surprise(actual, own, history.windows)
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

    def _result(self, parts: list[_Rows], grids: Grids, head: Any) -> Frame:
        counts = np.array([len(part.statuses) for part in parts], np.int64)
        runs = [
            (status, len([*rows]))
            for part in parts
            for status, rows in itertools.groupby(part.statuses)
        ]
        texts = [Texts.of([status for status, _ in runs], [count for _, count in runs])]
        if self._whole.details:
            some, notes = np.flatnonzero(counts).tolist(), grids.report.notes()
            texts.append(Texts.of(map(grids.step_texts.get, some), counts[some]))
            texts.append(Texts.of((notes[n] for n in some), counts[some]))
        integers = np.hstack([np.empty((3, 0), np.int64), *(part.integers for part in parts)])
        doubles = np.hstack(
            [np.empty((2 * self._whole.targets + 1, 0)), *(part.doubles for part in parts)]
        )
        return Frame(np.append(0, np.cumsum(counts)), integers, doubles, texts, head)
