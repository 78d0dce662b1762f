"""`fleet_evaluate`. docs/user-guide/scoring.md is its manual."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...api import ModelFacts, Series
from ...api.call import Call
from ...api.errors import printable
from ...api.options import without
from ...wire.frame import NULL, Frame, Texts
from .. import limits
from ..forecast import accuracy
from ..forecast.forecaster import Forecaster
from ..forecast.models import options_for_models, validation_call
from ..forecast.reset_cycles import StepTimes
from ..forecast.wall_order import naive_by_the_wall_clock
from ..quality.status import USUAL_NOTE_BYTES, StatusReport
from ..request import horizon
from ..request.arguments import READING_PARAMETERS, ArgumentReader
from ..request.function import OK, Parameter, Routine
from ..request.invocation import BadArgument, Invocation
from ..request.options import Extent, ForecastOptions
from ..request.series import SeriesRows
from ..resample.resampled import GridGroup
from ..resample.resampler import Resampler
from ..resample.row_reader import RowReader

BASELINE = "seasonal_naive"
_WINDOWS, _QUANTILES = 3, (0.1, 0.9)


class _Model(NamedTuple):
    label: str
    facts: ModelFacts
    options: ForecastOptions
    """Without what this model does not take."""
    check: Call

    def with_horizon_of(self, extent: Extent) -> _Model:
        extent = replace(extent, context=self.options.extent.context)
        return self._replace(options=replace(self.options, extent=extent))


class FleetEvaluate:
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
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._arguments = reader = ArgumentReader(invocation)
        self._row_reader = RowReader(reader)
        self._steps_asked = horizon.output_length(invocation)
        self._max_horizon, self._windows = max_horizon, invocation.whole("backtest", _WINDOWS, 1)
        self._season = invocation.whole("season", 1, 1) if invocation.text("season") else None
        limits.check(self._season or 1, limits.HISTORY_STEPS, "steps in a season")
        options = reader.forecast_options(ModelFacts(), self._steps_asked, self._windows)
        self._options = options
        listed = list(_listed(invocation))
        facts = {model_id: facts_of(model_id) for model_id, _ in listed}
        shared = options_for_models(invocation.options("model_options"), facts, self.parameters)
        models = [
            self._model(invocation, model_id, option_text, facts[model_id], shared[model_id])
            for model_id, option_text in listed
        ]
        values_per_row = sum(model.options.values_per_row for model in models)
        resample_options = reader.resample_options(options.extent)
        extent = horizon.with_horizon(resample_options, invocation, values_per_row, max_horizon)
        whole_history = extent.with_whole_history(options.columns)
        self._resample_options = replace(resample_options, extent=whole_history)
        self._models = [model.with_horizon_of(extent) for model in models]
        self.checks: Sequence[Call] = [model.check for model in self._models]
        self._labels = [*(model.label for model in self._models), BASELINE]
        self._targets = [f"{reader.roles.names[target]}" for target in reader.targets]
        outputs: list[Any] = [("model", "text"), ("target", "text")]
        outputs += [*((name, "double") for name in accuracy.METRICS), ("rank", "integer")]
        outputs += [("status", "text")]
        outputs += [("step", "text"), ("season", "integer"), ("note", "text")] * options.details
        reader.roles.check_result(name for name, _ in outputs)
        names = max(map(len, self._labels)) + max(map(len, self._targets))
        self.layout = reader.layout(
            outputs,
            result_rows=len(self._labels) * options.columns.targets,
            result_text_bytes=names + USUAL_NOTE_BYTES * (1 + options.details),
            calls_per_series=self._windows * len(self._models),
            most_series=horizon.most_series(self._resample_options, values_per_row),
        )

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        forecasters = [
            Forecaster(rows.series, model.options, model.facts, self._max_horizon)
            for model in self._models
        ]
        fleet = self._row_reader.allocate(rows)
        report = StatusReport(rows.series, self._options.columns, self._options.details)
        resampler = Resampler(fleet, self._resample_options, report)
        held = (
            fleet.values.nbytes
            + resampler.working_bytes
            + sum(forecaster.working_bytes for forecaster in forecasters)
        )
        return held, self._steps(rows, fleet, resampler, forecasters)

    def _model(
        self,
        invocation: Invocation,
        model_id: str,
        option_text: str,
        facts: ModelFacts,
        shared_options: Mapping[str, str],
    ) -> _Model:
        written = replace(invocation, arguments={"models": option_text}).options("models")
        model_options = without(shared_options, *written)
        model_options |= options_for_models(written, {model_id: facts}, self.parameters)[model_id]
        # The option context_length also says how much we read for a model that does not have it.
        all_options = invocation.options("model_options") | written
        arguments = {**invocation.arguments, "model_options": all_options}
        reader = ArgumentReader(replace(invocation, arguments=arguments))
        options = reader.forecast_options(facts, self._steps_asked, self._windows)
        options = replace(
            options, quantiles=(options.quantiles or _QUANTILES) * facts.gives_quantiles
        )
        if not facts.takes_covariates:
            options = replace(options, columns=options.columns.without_covariates())
        check = validation_call(model_id, model_options, options, facts)
        label = f"{model_id}({option_text})" if option_text else model_id
        return _Model(label, facts, options, replace(check, repeats=True))

    def _steps(
        self, rows: Frame, fleet: SeriesRows, resampler: Resampler, forecasters: list[Forecaster]
    ) -> Routine[tuple[Frame, Mapping[int, str]]]:
        report, options = resampler.report, self._options
        shape = rows.series, options.columns.targets, len(self._labels), len(accuracy.METRICS)
        scores, seasons = np.full(shape, np.nan), np.full(rows.series, NULL)
        yield from self._row_reader.read(rows, fleet, report)
        for model in self._models:
            if options.columns.covariates > model.options.columns.covariates:
                report.note(np.arange(rows.series), f"{model.label} takes no covariates.")
        for group in resampler.groups():
            yield None
            if not group:
                continue
            for model, forecaster in zip(self._models, forecasters, strict=True):
                forecaster.report.copy_failures(report, group.resampled.ids)
                model_input = replace(
                    group.resampled, values=group.resampled.values[: model.options.columns.count]
                )
                yield from forecaster.forecast(model_input, resampler.table, model.check)
            for member, series in enumerate(group.resampled.ids.tolist()):
                seasons[series] = season = self._season_of(group, member)
                self._score(group, member, season, forecasters, resampler, scores[series])
                yield None
        return self._result(
            scores, seasons, resampler, [forecaster.report for forecaster in forecasters]
        )

    def _season_of(self, group: GridGroup, member: int) -> int:
        before = group.resampled.starts[member] - group.resampled.begins[member]
        usual = group.grid.select(np.array([member])).seasons()
        return self._season or next((season for season in usual if 2 * season <= before), 1)

    def _score(
        self,
        group: GridGroup,
        member: int,
        season: int,
        forecasters: list[Forecaster],
        resampler: Resampler,
        scores: Series,
    ) -> None:
        resampled = group.resampled
        report = resampler.report
        series = int(resampled.ids[member])
        table = resampler.table
        (numbers,) = table.numbers(np.array([series]))
        first_row = table.first_rows[numbers[0]]
        lengths = group.lengths[member]
        before = max(0, int(resampled.starts[member] - resampled.begins[member]))
        span = np.array([[member], [resampled.starts[member] - before], [before + lengths.sum()]])
        offsets = group.window_offsets[member]
        # A shorter window is padded with the rows that follow it, which are not scored.
        steps = offsets[:, None] + np.arange(lengths.max())
        rows = first_row + np.minimum(steps, lengths.sum() - 1)
        starts = before + offsets
        step_ticks = table.steps[series].repeat(len(starts))
        step_times = StepTimes(starts, table.times[first_row + offsets], step_ticks, table.clock)
        length_argument = "horizon" if self._resample_options.extent.duration else "output_length"
        targets = resampled.read(slice(self._options.columns.targets), *span)
        for target, values in enumerate(targets):
            if reason := _unusable(values[:before], values[before:], length_argument):
                report.fail(series, reason, [target])
            if report.failed[target, series]:
                continue
            backtest = as_read = accuracy.Backtest.from_values(values, starts, lengths, season)
            if self._options.finds_running_totals:
                backtest = as_read.despite_resets(values, step_times, lengths, season)
            if backtest is not as_read:
                name = self._options.columns.name(target)
                note = f"{name} is a running total, and was scored as if it had not been reset."
                report.note(np.array([series]), note)
            for place, (model, forecaster) in enumerate(
                zip(self._models, forecasters, strict=True)
            ):
                if not forecaster.report.failed[target, series]:
                    forecasts = forecaster.values[target, :-1][:, rows]
                    scores[target, place] = backtest.metrics(forecasts, model.options.quantiles)
            naive = backtest.naive
            by_the_clock = season > 1 and backtest is as_read
            for window in np.flatnonzero(table.local_steps[target, numbers] * by_the_clock):
                naive[window, : lengths[window]] = naive_by_the_wall_clock(
                    values[: starts[window]], season, table, target, numbers[window]
                )
            scores[target, -1] = backtest.metrics(naive.clip(*self._options.bounds)[None], ())

    def _result(
        self, scores: Series, seasons: Any, resampler: Resampler, reports: list[StatusReport]
    ) -> tuple[Frame, Mapping[int, str]]:
        series, targets, models, _ = scores.shape
        shared, rows_per_series, failures = resampler.report, targets * models, dict[int, str]()
        statuses = []
        for number, target, place in np.ndindex(series, targets, models):
            model_reason = reports[place].reason(number, target) if place < len(reports) else None
            statuses.append(shared.reason(number, target) or model_reason or OK)
            if model_reason and not shared.failed[target, number]:
                failures.setdefault(number, f"{self._labels[place]}: {model_reason}")
        failures |= shared.statuses()
        errors = scores[..., 0]
        ranks = np.where(
            np.isnan(errors), NULL, 1 + (errors[..., None] > errors[..., None, :]).sum(-1)
        )
        texts = [
            Texts.from_runs(self._labels * series * targets, np.ones(series * rows_per_series)),
            Texts.from_runs(self._targets * series, np.full(series * targets, models)),
            Texts.from_runs(statuses, np.ones(series * rows_per_series)),
        ]
        integers = [ranks.ravel()]
        if self._options.details:
            integers.append(seasons.repeat(rows_per_series))
            texts.append(
                Texts.from_runs(
                    map(resampler.step_texts.get, range(series)), np.full(series, rows_per_series)
                )
            )
            texts.append(Texts.from_runs(shared.notes(), np.full(series, rows_per_series)))
        doubles, head = (
            scores.reshape(-1, scores.shape[-1]).T,
            shared.reply_head(failures, self._arguments.stops_on_error),
        )
        return Frame(
            rows_per_series * np.arange(series + 1), np.array(integers), doubles, texts, head
        ), failures


FUNCTION = FleetEvaluate


def _listed(invocation: Invocation) -> Iterator[tuple[str, str]]:
    """Each model, with its own options as text."""
    argument = invocation.arguments["models"]
    if isinstance(argument, dict):
        raise BadArgument("models must be a list, or text such as 'a; b(name=value)'.")
    text, seen = argument if isinstance(argument, str) else ";".join(argument), set()
    for item in filter(None, map(str.strip, re.findall(r"(?:\([^()]*\)|[^;,])+", text))):
        if not (found := re.fullmatch(r"([^\s()]+)\s*(?:\(([^()]*)\))?", item)):
            raise BadArgument(f"models has '{printable(item)}'. Write them as 'a; b(name=value)'.")
        if (model := (found[1], (found[2] or "").strip())) in seen:
            raise BadArgument(f"models has {printable(item)} twice.")
        if model != (BASELINE, ""):
            seen.add(model)
            limits.check(len(seen), limits.MAX_MODELS, "models")
            yield model
    if not seen:
        raise BadArgument(f"models must name a model to compare with {BASELINE}.")


def _unusable(before: Series, actual: Series, length_argument: str) -> str | None:
    if np.count_nonzero(~np.isnan(before)) < 2:
        return (
            "The series has fewer than two values before its first window. "
            f"Lower backtest or {length_argument}."
        )
    if np.isnan(actual).all():
        return "The series has no value in the windows that are scored."
    if np.isinf(actual).any() or np.isinf(before).any():
        return "The series holds an infinity."
    return None
