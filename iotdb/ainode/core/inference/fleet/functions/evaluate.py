"""`fleet_evaluate`: scores models by a backtest on each series.

Each model forecasts the last windows of each series from the data before them, and the forecasts
are compared with the actual values. The result has one row for each series, target and model.
Seasonal naive is always among the models, as the baseline.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ...api import ModelFacts, Series
from ...api.call import Call
from ...api.ragged import Counts
from ...wire.frame import NULL, Frame, Texts
from .. import limits
from ..forecast import accuracy
from ..forecast.model_list import (
    ListedModel,
    PreparedModel,
    parse_model_list,
    prepare_models,
    refuse_repeats,
)
from ..forecast.panel import ModelChoice, Panel, calls_per_series, validation_calls
from ..forecast.reset_cycles import StepTimes
from ..forecast.seasonal_naive import NAIVE, season_lengths
from ..quality.status import USUAL_NOTE_BYTES, StatusReport
from ..request import horizon
from ..request.arguments import READING_PARAMETERS, ArgumentReader
from ..request.function import OK, Layout, OutputColumn, Parameter, ResultAndFailures, Routine
from ..request.invocation import BadArgument, Invocation
from ..request.series import SeriesRows
from ..resample.resampled import GridGroup
from ..resample.resampler import Resampler
from ..resample.row_reader import RowReader

BASELINE = NAIVE
"""The model that is always scored, for the others to be compared with."""

_DEFAULT_WINDOWS = 3
_DEFAULT_QUANTILES = 0.1, 0.9


class FleetEvaluate:
    """One call of `fleet_evaluate`. It implements `FleetFunction`."""

    parameters: ClassVar[Sequence[Parameter]] = (
        Parameter("models", required=True),
        Parameter("output_length", "INT64"),
        Parameter("backtest", "INT64"),
        Parameter("season", "INT64"),
        Parameter("quantiles"),
        Parameter("align_to", "INT64"),
        *READING_PARAMETERS,
        horizon.HORIZON_PARAMETER,
    )

    def __init__(
        self, invocation: Invocation, get_facts: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        arguments = ArgumentReader(invocation)
        self._arguments = arguments
        self._row_reader = RowReader(arguments)
        self._max_horizon = max_horizon
        steps = horizon.output_length(invocation)
        windows = invocation.integer("backtest", _DEFAULT_WINDOWS, lowest=1)
        self._season = _read_season(invocation)
        self._options = arguments.forecast_options(ModelFacts(), steps, windows)
        entries = _read_models(invocation)
        models = self._prepare_models(entries, get_facts)

        values_per_row = sum(model.options.values_per_row for model in models)
        resample_options = arguments.resample_options(self._options.extent)
        extent = horizon.extent_with_horizon(
            resample_options, invocation, values_per_row, max_horizon
        )
        has_blends = any(len(entry) > 1 for entry in entries)
        self._resample_options = replace(
            resample_options,
            # MASE is scaled by more history than a model reads.
            extent=extent.with_whole_history(self._options.columns),
            keeps_history=has_blends or bool(arguments.holidays),
        )

        by_label = {model.label: model.with_horizon(extent) for model in models}
        self._choices = [
            ModelChoice([by_label[model.label] for model in entry]) for entry in entries
        ]
        self._labels = [choice.label for choice in self._choices]
        self._quantile_levels = [choice.options.quantiles for choice in self._choices]
        self._target_names = [str(arguments.roles.names[target]) for target in arguments.targets]
        self.empty_calls: Sequence[Call] = validation_calls(list(by_label.values()))
        self.layout = self._build_layout(values_per_row)

    def begin(self, rows: Frame) -> tuple[int, Routine[ResultAndFailures]]:
        """Return the memory that scoring these series needs, and the routine that does it."""
        options = self._resample_options
        report = StatusReport(rows.series, options.columns, options.details)
        panel = Panel(rows.series, self._choices, options, self._max_horizon, report)
        series_rows = self._row_reader.allocate(rows)
        resampler = Resampler(series_rows, options, report)
        held_bytes = series_rows.values.nbytes + resampler.working_bytes + panel.working_bytes
        return held_bytes, self._run(rows, series_rows, resampler, panel)

    def _prepare_models(
        self, entries: Sequence[Sequence[ListedModel]], get_facts: Callable[[str], ModelFacts]
    ) -> list[PreparedModel]:
        """Prepare each model once, even if it is listed both alone and in blends."""
        distinct_models = list(dict.fromkeys(model for entry in entries for model in entry))
        prepared = prepare_models(
            self._arguments,
            distinct_models,
            "models",
            get_facts,
            self.parameters,
            self._options.extent,
            self._season,
        )
        quantiles = self._options.quantiles or _DEFAULT_QUANTILES
        models = []
        for model in prepared:
            # A later backtest often has the same windows, so the node may cache their forecasts.
            cached_call = replace(model.empty_call, repeats=True)
            models.append(model._replace(empty_call=cached_call).without_unsupported(quantiles))
        return models

    def _build_layout(self, values_per_row: int) -> Layout:
        outputs: list[OutputColumn] = [("model", "text"), ("target", "text")]
        outputs += [(metric, "double") for metric in accuracy.METRICS]
        outputs += [("rank", "integer"), ("status", "text")]
        # A row has the names of its model and its target, a status, and perhaps a note.
        text_bytes = max(map(len, self._labels)) + max(map(len, self._target_names))
        text_bytes += USUAL_NOTE_BYTES
        if self._options.details:
            outputs += [("step", "text"), ("season", "integer"), ("note", "text")]
            text_bytes += USUAL_NOTE_BYTES
        self._arguments.roles.check_result(name for name, _ in outputs)
        return self._arguments.layout(
            outputs,
            result_rows=len(self._labels) * self._options.columns.targets,
            result_text_bytes=text_bytes,
            calls_per_series=calls_per_series(self._choices),
            most_series=horizon.max_series_per_frame(self._resample_options, values_per_row),
        )

    def _run(
        self, rows: Frame, series_rows: SeriesRows, resampler: Resampler, panel: Panel
    ) -> Routine[ResultAndFailures]:
        report = resampler.report
        shape = rows.series, len(self._target_names), len(self._labels), len(accuracy.METRICS)
        scores = np.full(shape, np.nan)
        seasons = np.full(rows.series, NULL)
        yield from self._row_reader.read(rows, series_rows, report)
        calendars = None
        if holidays := self._arguments.holidays:
            calendars = yield from holidays.calendars(rows, self.layout.texts, report.fail)
        for group in resampler.groups():
            yield None
            if not group:
                continue
            yield from panel.forecast(group, resampler.table, calendars)
            seasons[group.resampled.ids] = season_lengths(group, self._season)
            for member, series in enumerate(group.resampled.ids.tolist()):
                season = int(seasons[series])
                self._score_series(group, member, season, panel, resampler, scores[series])
                yield None
        model_reports = [result.report for result in panel.results]
        return self._build_result(scores, seasons, resampler, model_reports)

    def _score_series(
        self,
        group: GridGroup,
        member: int,
        season: int,
        panel: Panel,
        resampler: Resampler,
        scores: Series,
    ) -> None:
        """Fill in `scores`, which is [targets, models, metrics], for one series of a group."""
        resampled = group.resampled
        report = resampler.report
        table = resampler.table
        series = int(resampled.ids[member])
        (window_numbers,) = table.numbers(np.array([series]))
        first_row = table.first_rows[window_numbers[0]]
        lengths = group.lengths[member]
        window_offsets = group.window_offsets[member]

        # These are the forecasts' rows, as [windows, steps]. A shorter window is padded with the
        # rows that follow it, which are not scored.
        steps = window_offsets[:, None] + np.arange(lengths.max())
        forecast_rows = first_row + np.minimum(steps, lengths.sum() - 1)

        # Each target is read from the start of its history to the end of its last window.
        history_steps = max(0, int(resampled.starts[member] - resampled.begins[member]))
        targets = resampled.read(
            slice(self._options.columns.targets),
            np.array([member]),
            np.array([resampled.starts[member] - history_steps]),
            np.array([history_steps + lengths.sum()]),
        )
        step_times = StepTimes(
            starts=history_steps + window_offsets,
            start_times=table.times[first_row + window_offsets],
            steps=table.steps[series].repeat(len(window_offsets)),
            clock=table.clock,
        )
        for target, values in enumerate(targets):
            if reason := self._why_unscorable(values[:history_steps], values[history_steps:]):
                report.fail(series, reason, [target])
            if report.failed[target, series]:
                continue
            as_read = accuracy.Backtest.from_values(values, step_times.starts, lengths, season)
            backtest = as_read
            if self._options.finds_running_totals:
                backtest = as_read.without_unforeseen_resets(values, step_times, lengths, season)
            if backtest is not as_read:
                name = self._options.columns.name(target)
                note = f"{name} is a running total, and was scored as if it had not been reset."
                report.note(np.array([series]), note)
            for model, result in enumerate(panel.results):
                if not result.report.failed[target, series]:
                    # The last column holds the actual values.
                    forecasts = result.values[target, :-1][:, forecast_rows]
                    levels = self._quantile_levels[model]
                    scores[target, model] = backtest.metrics(forecasts, levels)

    def _why_unscorable(self, history: Series, actual: Series) -> str | None:
        if np.count_nonzero(~np.isnan(history)) < 2:
            argument = "horizon" if self._resample_options.extent.duration else "output_length"
            return (
                "The series has fewer than two values before its first window. "
                f"Lower backtest or {argument}."
            )
        if np.isnan(actual).all():
            return (
                "The series has no value in the windows that are scored. Raise backtest, or give "
                "an earlier output_start_time."
            )
        if np.isinf(actual).any() or np.isinf(history).any():
            return "The series holds an infinity. Replace it with NULL."
        return None

    def _build_result(
        self,
        scores: Series,
        seasons: Counts,
        resampler: Resampler,
        model_reports: list[StatusReport],
    ) -> ResultAndFailures:
        """Build the rows, ordered by series, target and model, as `scores` is."""
        series_count, target_count, model_count, metric_count = scores.shape
        rows_per_series = target_count * model_count
        report = resampler.report
        statuses, failures = self._row_statuses(series_count, report, model_reports)

        one_row_each = np.ones(series_count * rows_per_series)
        target_rows = np.full(series_count * target_count, model_count)
        texts = [
            Texts.from_runs(self._labels * (series_count * target_count), one_row_each),
            Texts.from_runs(self._target_names * series_count, target_rows),
            Texts.from_runs(statuses, one_row_each),
        ]
        integers = [_ranks(scores[..., accuracy.METRICS.index("mae")]).ravel()]
        if self._options.details:
            series_row_counts = np.full(series_count, rows_per_series)
            step_texts = map(resampler.step_texts.get, range(series_count))
            integers.append(seasons.repeat(rows_per_series))
            texts.append(Texts.from_runs(step_texts, series_row_counts))
            texts.append(Texts.from_runs(report.notes(), series_row_counts))
        doubles = scores.reshape(-1, metric_count).T
        head = report.reply_head(failures, self._arguments.stops_on_error)
        offsets = rows_per_series * np.arange(series_count + 1)
        return Frame(offsets, np.array(integers), doubles, texts, head), failures

    def _row_statuses(
        self, series_count: int, report: StatusReport, model_reports: list[StatusReport]
    ) -> tuple[list[str], dict[int, str]]:
        """Return the status of each row, and a reason for each series with any failed row.

        `report` has the failures that hold for all models, which take precedence over a model's.
        """
        statuses = []
        failures: dict[int, str] = {}
        shape = series_count, len(self._target_names), len(self._labels)
        for series, target, model in np.ndindex(shape):
            model_reason = model_reports[model].reason(series, target)
            statuses.append(report.reason(series, target) or model_reason or OK)
            if model_reason and not report.failed[target, series]:
                failures.setdefault(series, f"{self._labels[model]}: {model_reason}")
        return statuses, failures | report.statuses()


FUNCTION = FleetEvaluate


def _read_season(invocation: Invocation) -> int | None:
    """Return the steps in a season, or None if each series is to have its usual season."""
    if not invocation.text("season"):
        return None
    season = invocation.integer("season", default=1, lowest=1)
    limits.check(season, limits.HISTORY_STEPS, "steps in a season")
    return season


def _read_models(invocation: Invocation) -> list[tuple[ListedModel, ...]]:
    """Return the models and blends to score. The baseline is last, whether it is listed or not."""
    baseline = (ListedModel(BASELINE),)
    entries = [entry for entry in parse_model_list(invocation, "models") if entry != baseline]
    if not entries:
        raise BadArgument(f"models must name a model to compare with {BASELINE}.")
    limits.check(len(entries), limits.MAX_MODELS, "models")
    refuse_repeats([" + ".join(model.label for model in entry) for entry in entries], "models")
    return [*entries, baseline]


def _ranks(errors: Series) -> Counts:
    """Rank the models, which are the last axis, from 1. Equal errors share a rank."""
    better_models = (errors[..., None] > errors[..., None, :]).sum(axis=-1)
    return np.where(np.isnan(errors), NULL, 1 + better_models)
