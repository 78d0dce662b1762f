"""Reads the arguments of `fleet_detect`, judges each series of a frame, and builds the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ....api import ModelFacts
from ....api.call import Call
from ....wire.frame import NULL, Frame, Texts
from ... import limits
from ...quality.status import USUAL_NOTE_BYTES, StatusReport
from ...request.arguments import CONTEXT_OPTION, READING_PARAMETERS, ArgumentReader
from ...request.function import OK, Layout, OutputColumn, Parameter, ResultAndFailures, Routine
from ...request.invocation import BadArgument, Invocation
from ...request.options import Extent
from ...request.series import SeriesRows
from ...resample.resampled import GridGroup
from ...resample.resampler import Resampler
from ...resample.row_reader import RowReader
from ...timegrid.regions import HolidayCalendar
from .baseline import KINDS, score_stack
from .events import THRESHOLDS
from .history import History
from .judgement import CALIBRATING_VALUES, Judgement, ResultRows
from .second_opinion import SecondOpinion
from .stack import STACK_VALUES, stacks

# This many values are judged together, so that the model gets the windows of many series at once.
_BATCH_VALUES = 131_072
# For the estimate of memory: how many arrays are held for each value of the result, of a batch,
# and of the piece of a stack that is being scored.
_ARRAYS_OF_RESULTS = 4
_ARRAYS_OF_A_BATCH = 40
_ARRAYS_OF_A_PIECE = 120
_BYTES_PER_VALUE = 8
# How many windows a series is likely to need, with `since` and without.
_RECENT_WINDOWS = 2
_ALL_WINDOWS = 16
# A `since` further back than this may well lie before the data. The count of input rows is then the
# tighter bound on the result's size.
_LONGEST_CHECK_DAYS = 7


class FleetDetect:
    """One call of `fleet_detect`. It implements `FleetFunction`."""

    parameters: ClassVar[Sequence[Parameter]] = (
        Parameter("model_id"),
        Parameter("since", "TIMESTAMP"),
        Parameter("sensitivity"),
        *READING_PARAMETERS,
    )

    def __init__(
        self, invocation: Invocation, get_facts: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        arguments = ArgumentReader(invocation)
        self._arguments = arguments
        self._row_reader = RowReader(arguments)
        self._since = invocation.time("since")
        sensitivity = invocation.choice("sensitivity", list(THRESHOLDS)) or "medium"
        self._threshold = THRESHOLDS[sensitivity]
        self._bounds = invocation.bounds("bounds")
        whole_history = Extent(context=1).with_whole_history(arguments.columns)
        self._options = replace(
            arguments.resample_options(whole_history), keeps_grid=True, detecting=True
        )
        self._model = None
        if invocation.text("model_id"):
            self._model = SecondOpinion(arguments, get_facts, max_horizon, self.parameters)
        elif unused := sorted(invocation.arguments.keys() & {"model_options", CONTEXT_OPTION}):
            raise BadArgument(f"{unused[0]} is for a model. Give a model_id, or leave it out.")
        self.empty_calls: Sequence[Call] = [self._model.empty_call] if self._model else []
        self.layout = self._build_layout()

    def begin(self, rows: Frame) -> tuple[int, Routine[ResultAndFailures]]:
        """Return the memory that judging these series needs, and the routine that does it."""
        series_rows = self._row_reader.allocate(rows)
        options = self._options
        report = StatusReport(rows.series, options.columns, options.details)
        resampler = Resampler(series_rows, options, report)
        held_bytes = series_rows.values.nbytes + resampler.working_bytes + self._scoring_bytes(rows)
        if self._model:
            held_bytes += self._model.working_bytes
        return held_bytes, self._run(rows, series_rows, resampler)

    def _scoring_bytes(self, rows: Frame) -> int:
        """Estimate the most memory that the scores and the result of a frame take."""
        options = self._options
        if options.fills_empty_steps:
            longest_steps = options.extent.context
            total_steps = rows.series * longest_steps
        else:
            longest_steps = int(np.diff(rows.offsets).max(initial=0))
            total_steps = int(rows.offsets[-1])
        targets = options.columns.targets
        batch_values = min(total_steps * targets, _BATCH_VALUES + longest_steps * targets)
        piece_values = min(batch_values, max(STACK_VALUES, longest_steps))
        return _BYTES_PER_VALUE * (
            _ARRAYS_OF_RESULTS * total_steps * len(self.layout.outputs)
            + _ARRAYS_OF_A_BATCH * batch_values
            + _ARRAYS_OF_A_PIECE * piece_values
        )

    def _build_layout(self) -> Layout:
        options = self._options
        outputs = self._output_columns()
        self._arguments.roles.check_result(name for name, _ in outputs)
        max_rows = limits.MAX_REPLY_VALUES // len(outputs)
        max_series = limits.MAX_SERIES
        if options.fills_empty_steps:
            # With a fill, a few rows can make the longest history.
            max_series = max(1, max_rows // options.extent.context)
        windows = 1
        if self._model:
            windows = _ALL_WINDOWS if self._since is None else _RECENT_WINDOWS
        return self._arguments.layout(
            outputs,
            **self._result_size(),
            result_text_bytes=len(OK) + (USUAL_NOTE_BYTES if options.details else 0),
            calls_per_series=windows,
            most_series=max_series,
            most_rows=max_rows,
        )

    def _result_size(self) -> dict[str, int]:
        """Return the fields of the layout that say how many rows a series may give.

        The SQL client sends only as many series at once as it has room for in the result. So a call
        that checks only the last hours must not claim a result row for each row of history.
        """
        options = self._options
        if self._since is not None and options.start is not None:
            span = options.start - self._since
            if 0 < span <= _LONGEST_CHECK_DAYS * options.clock.day:
                interval = options.interval.size(options.clock) if options.interval else span
                return {
                    "result_rows": options.extent.context,
                    "result_ticks": span,
                    "longest_step_ticks": interval,
                }
        if self._since is not None and not options.fills_empty_steps:
            # Each input row may give two: its own, and the alarm of a silence before it. The three
            # others are the alarm and the end of a final silence, and an earlier value that is
            # moved forward to the step at `since`.
            return {"result_rows": 3, "result_rows_per_row": 2, "result_since": self._since}
        # Besides its values, a series may have rows for a silence's alarm and a silent end.
        return {"result_rows": 2, "result_rows_per_row": 1}

    def _output_columns(self) -> list[OutputColumn]:
        roles = self._arguments.roles
        outputs: list[OutputColumn] = [(str(roles.names[roles.time]), "timestamp")]
        for target in self._arguments.targets:
            name = roles.names[target]
            outputs += [(f"{name}", "double"), (f"{name}_expected", "double")]
        outputs += [("score", "double"), ("is_anomaly", "boolean"), ("event_start", "timestamp")]
        outputs += [("status", "text")]
        if self._options.details:
            outputs += [("step", "text"), ("note", "text"), ("kind", "text")]
        return outputs

    def _run(
        self, rows: Frame, series_rows: SeriesRows, resampler: Resampler
    ) -> Routine[ResultAndFailures]:
        report = resampler.report
        yield from self._row_reader.read(rows, series_rows, report)
        calendars: Sequence[HolidayCalendar | None] = [None] * rows.series
        if holidays := self._arguments.holidays:
            calendars = yield from holidays.calendars(rows, self.layout.texts, report.fail)
        judged = yield from self._judge_in_batches(resampler, calendars)
        parts, failures = self._add_failures(judged, rows, report)
        head = report.reply_head(failures, self._arguments.stops_on_error)
        head["anomalous"] = [series for series, part in enumerate(parts) if part.has_alarm]
        return self._build_result(parts, resampler, head), failures

    def _judge_in_batches(
        self, resampler: Resampler, calendars: Sequence[HolidayCalendar | None]
    ) -> Routine[dict[int, ResultRows]]:
        """Return the rows of each series that can be judged, by its number in the frame."""
        judged: dict[int, ResultRows] = {}
        batch: list[History] = []
        batch_values = 0
        for group in resampler.groups():
            yield None
            if not group:
                continue
            for history in self._histories(group, calendars, resampler.report):
                # The batch ends before it overflows, since the extra series would need a stack of
                # its own, which is slow.
                if batch and batch_values + history.values.size > _BATCH_VALUES:
                    judged |= yield from self._judge(batch)
                    batch = []
                    batch_values = 0
                batch.append(history)
                batch_values += history.values.size
                yield None
        judged |= yield from self._judge(batch)
        return judged

    def _add_failures(
        self, judged: Mapping[int, ResultRows], rows: Frame, report: StatusReport
    ) -> tuple[list[ResultRows], dict[int, str]]:
        """Return the rows of every series, and a status for each series with any failure.

        A failure in the report holds for all rows of its series. A model's failure holds only for
        the rows of its window.
        """
        failures = report.statuses()
        parts = []
        for series in range(rows.series):
            part = judged.get(series)
            if not part or (series in failures and not len(part.kinds)):
                part = self._failure_row(rows, series)
            if series in failures:
                part = part._replace(statuses=[(failures[series], len(part.kinds))])
            elif reason := next((status for status, _ in part.statuses if status != OK), None):
                failures[series] = reason
            parts.append(part)
        return parts, failures

    def _histories(
        self, group: GridGroup, calendars: Sequence[HolidayCalendar | None], report: StatusReport
    ) -> Iterator[History]:
        """Yield each series of the group that can be judged, and fail the others."""
        resampled = group.resampled
        max_steps = self._options.extent.context
        until = self._since if self._options.start is None else None
        for member, series in enumerate(resampled.ids.tolist()):
            if resampled.starts[member] - resampled.begins[member] > max_steps:
                advice = "Select less history, or set a longer output_interval."
                report.fail(series, f"The series spans more than {max_steps:,} steps. {advice}")
            failed = report.failed[:, series]
            if failed.all():
                continue
            history = History.from_group(group, member, failed, until, calendars[series])
            count = np.count_nonzero(history.has_value)
            if np.count_nonzero(history.has_value[:-1]) >= CALIBRATING_VALUES:
                yield history
            else:
                reason = f"The series needs more than {CALIBRATING_VALUES} values, but has {count}."
                report.fail(series, reason)

    def _judge(self, histories: Sequence[History]) -> Routine[dict[int, ResultRows]]:
        since = NULL if self._since is None else self._since
        judgements = []
        for stack in stacks(histories):
            all_scores = yield from score_stack(stack, self._options, since)
            for history, scores in zip(stack.histories, all_scores, strict=True):
                judgements.append(Judgement(history, scores, since, self._threshold))
        if self._model:
            yield from self._model.consult(judgements)
        judged = {}
        for judgement in judgements:
            judged[judgement.history.series_id] = judgement.rows(
                self._bounds, self._options.details
            )
            yield None
        return judged

    def _failure_row(self, rows: Frame, series: int) -> ResultRows:
        """Return one empty row at the series' last time, so that INSERT can store its status."""
        times = rows.integers[0, rows.offsets[series] : rows.offsets[series + 1]]
        integers = np.array([[times.max(initial=NULL)], [NULL], [NULL]])
        doubles = np.full((2 * self._options.columns.targets + 1, 1), np.nan)
        return ResultRows(integers, doubles, [(OK, 1)], np.array([-1]))

    def _build_result(
        self, parts: list[ResultRows], resampler: Resampler, head: dict[str, Any]
    ) -> Frame:
        counts = np.array([len(part.kinds) for part in parts], np.int64)
        runs = [(status, count) for part in parts for status, count in part.statuses if count]
        texts = [Texts.from_runs([status for status, _ in runs], [count for _, count in runs])]
        if self._options.details:
            with_rows = np.flatnonzero(counts).tolist()
            notes = resampler.report.notes()
            step_texts = map(resampler.step_texts.get, with_rows)
            texts += [
                Texts.from_runs(step_texts, counts[with_rows]),
                Texts.from_runs((notes[series] for series in with_rows), counts[with_rows]),
                _kind_column(parts),
            ]
        # The empty arrays give a frame without series its columns.
        no_doubles = np.empty((2 * self._options.columns.targets + 1, 0))
        integers = np.hstack([np.empty((3, 0), np.int64), *(part.integers for part in parts)])
        doubles = np.hstack([no_doubles, *(part.doubles for part in parts)])
        return Frame(np.append(0, np.cumsum(counts)), integers, doubles, texts, head)


def _kind_column(parts: Sequence[ResultRows]) -> Texts:
    """Return the name of each row's kind of anomaly, as runs of equal texts."""
    kinds = np.concatenate([np.empty(0, np.int64), *(part.kinds for part in parts)])
    # No kind has the index that is put in front, so the first row always starts a run.
    run_starts = np.flatnonzero(np.diff(kinds, prepend=len(KINDS)))
    names = [KINDS[kind] if kind >= 0 else None for kind in kinds[run_starts].tolist()]
    return Texts.from_runs(names, np.diff(run_starts, append=len(kinds)))
