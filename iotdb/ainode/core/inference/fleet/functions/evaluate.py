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
from ...wire.frame import NULL, Frame, Texts
from .. import limits
from ..forecast import accuracy
from ..forecast.forecaster import Forecaster
from ..forecast.models import check_of, note_ignored_options
from ..quality.status import USUAL_NOTE_BYTES, Report
from ..request.arguments import READING_PARAMETERS, FleetReader
from ..request.function import OK, Layout, Parameter, Routine
from ..request.invocation import BadArgument, Invocation
from ..request.options import Arguments
from ..request.series import Fleet, Gridded, Placed
from ..resample.resampler import Grids

BASELINE = "seasonal_naive"
_WINDOWS, _QUANTILES = 3, (0.1, 0.9)


class _Model(NamedTuple):
    label: str
    facts: ModelFacts
    given: Arguments
    """Without what this model does not take."""
    check: Call


class FleetEvaluate:
    parameters: ClassVar[Sequence[Parameter]] = (
        Parameter("models", required=True),
        Parameter("output_length", "INT64"),
        Parameter("backtest", "INT64"),
        Parameter("season", "INT64"),
        Parameter("quantiles"),
        Parameter("align_to", "INT64"),
        *READING_PARAMETERS,
    )

    def __init__(
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._reader = reader = FleetReader(invocation)
        self._horizon = horizon = invocation.whole("output_length", 96, lowest=1)
        self._max_horizon, self._windows = max_horizon, invocation.whole("backtest", _WINDOWS, 1)
        self._season = invocation.whole("season", 1, 1) if invocation.text("season") else None
        limits.check(self._season or 1, limits.HISTORY_STEPS, "steps in a season")
        self._given = given = replace(reader.arguments(ModelFacts()), backtest=self._windows)
        self._models = [self._model(invocation, *each, facts_of) for each in _listed(invocation)]
        self.checks: Sequence[Call] = [model.check for model in self._models]
        self._labels = [*(model.label for model in self._models), BASELINE]
        self._targets = [f"{reader.roles.names[target]}" for target in reader.targets]
        outputs: list[Any] = [("model", "text"), ("target", "text")]
        outputs += [*((name, "double") for name in accuracy.METRICS), ("rank", "integer")]
        outputs += [("status", "text")]
        outputs += [("step", "text"), ("season", "integer"), ("note", "text")] * given.details
        reader.roles.check_result(name for name, _ in outputs)
        names = max(map(len, self._labels)) + max(map(len, self._targets))
        values = sum(model.given.reply_values(horizon) for model in self._models)
        self.layout = Layout(
            reader.roles.keys,
            reader.roles.time,
            reader.doubles,
            reader.texts,
            outputs,
            result_rows=len(self._labels) * given.targets,
            result_text_bytes=names + USUAL_NOTE_BYTES * (1 + given.details),
            null_texts=reader.null_texts,
            calls_per_series=self._windows * len(self._models),
            most_series=max(1, limits.MAX_REPLY_VALUES // values),
        )

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        horizon = self._horizon
        forecasters = [
            Forecaster(rows.series, model.given, horizon, model.facts, self._max_horizon)
            for model in self._models
        ]
        fleet = self._reader.fleet(rows, self._given.whole_history(horizon))
        grids = Grids(fleet, horizon, Report(rows.series, self._given))
        held = (
            fleet.values.nbytes
            + grids.working_bytes
            + sum(each.working_bytes for each in forecasters)
        )
        return held, self._steps(rows, fleet, grids, forecasters)

    def _model(
        self, invocation: Invocation, model_id: str, own: str, facts_of: Callable[[str], ModelFacts]
    ) -> _Model:
        options = invocation.options("model_options")
        options = options | replace(invocation, arguments={"models": own}).options("models")
        arguments = {**invocation.arguments, "model_options": options}
        reader, facts = FleetReader(replace(invocation, arguments=arguments)), facts_of(model_id)
        given = replace(reader.arguments(facts), backtest=self._windows)
        given = replace(given, quantiles=(given.quantiles or _QUANTILES) * facts.gives_quantiles)
        if not facts.takes_covariates:
            given = replace(given, covariates=0, categories=0, known=())
        check = check_of(model_id, reader.options(facts), given, facts, self._horizon)
        label = f"{model_id}({own})" if own else model_id
        return _Model(label, facts, given, replace(check, repeats=True))

    def _steps(
        self, rows: Frame, fleet: Fleet, grids: Grids, forecasters: list[Forecaster]
    ) -> Routine[tuple[Frame, Mapping[int, str]]]:
        report, given = grids.report, self._given
        shape = rows.series, given.targets, len(self._labels), len(accuracy.METRICS)
        scores, seasons = np.full(shape, np.nan), np.full(rows.series, NULL)
        yield from self._reader.read(rows, fleet, report)
        for model in self._models:
            note_ignored_options(model.check, model.facts, report)
            if given.covariates > model.given.covariates:
                report.note(np.arange(rows.series), f"{model.label} takes no covariates.")
        for piece in grids.pieces():
            yield None
            if not piece:
                continue
            for model, forecaster in zip(self._models, forecasters, strict=True):
                forecaster.report.fail_as(report, piece.gridded.series)
                own = replace(piece.gridded, values=piece.gridded.values[: model.given.columns])
                yield from forecaster.forecast(own, model.check)
            for member, series in enumerate(piece.gridded.series.tolist()):
                seasons[series] = season = self._season_of(piece, member)
                self._score(piece.gridded, member, season, forecasters, report, scores[series])
                yield None
        return self._result(scores, seasons, grids, [each.report for each in forecasters])

    def _season_of(self, piece: Placed, member: int) -> int:
        before = piece.gridded.starts[member] - piece.gridded.begins[member]
        usual = piece.slots.of(np.array([member])).seasons()
        return self._season or next((each for each in usual if 2 * each <= before), 1)

    def _score(
        self,
        gridded: Gridded,
        member: int,
        season: int,
        forecasters: list[Forecaster],
        report: Report,
        scores: Series,
    ) -> None:
        series, horizon, windows = int(gridded.series[member]), self._horizon, self._windows
        before = max(0, int(gridded.starts[member] - gridded.begins[member]))
        span = np.array([[member], [gridded.starts[member] - before], [before + windows * horizon]])
        starts = range(before, before + windows * horizon, horizon)
        for target, values in enumerate(gridded.read(slice(self._given.targets), *span)):
            actual = values[before:].reshape(windows, horizon)
            if reason := _unusable(values[:before], actual):
                report.fail(series, reason, [target])
            if report.failed[target, series]:
                continue
            scale = accuracy.scales(values, starts, season)
            for place, (model, done) in enumerate(zip(self._models, forecasters, strict=True)):
                if not done.report.failed[target, series]:
                    own = done.values[target, :-1, series * windows : (series + 1) * windows]
                    scores[target, place] = accuracy.metrics(
                        actual, own, model.given.quantiles, scale
                    )
            naive = accuracy.seasonal_naive(values, starts, horizon, season).clip(
                *self._given.bounds
            )
            scores[target, -1] = accuracy.metrics(actual, naive[None], (), scale)

    def _result(
        self, scores: Series, seasons: Any, grids: Grids, reports: list[Report]
    ) -> tuple[Frame, Mapping[int, str]]:
        series, targets, models, _ = scores.shape
        shared, each, failures = grids.report, targets * models, dict[int, str]()
        statuses = []
        for number, target, place in np.ndindex(series, targets, models):
            own = reports[place].reason(number, target) if place < len(reports) else None
            statuses.append(shared.reason(number, target) or own or OK)
            if own and not shared.failed[target, number]:
                failures.setdefault(number, f"{self._labels[place]}: {own}")
        failures |= shared.statuses()
        errors = scores[..., 0]
        ranks = np.where(
            np.isnan(errors), NULL, 1 + (errors[..., None] > errors[..., None, :]).sum(-1)
        )
        texts = [
            Texts.of(self._labels * series * targets, np.ones(series * each)),
            Texts.of(self._targets * series, np.full(series * targets, models)),
            Texts.of(statuses, np.ones(series * each)),
        ]
        integers = [ranks.ravel()]
        if self._given.details:
            integers.append(seasons.repeat(each))
            texts.append(Texts.of(map(grids.step_texts.get, range(series)), np.full(series, each)))
            texts.append(Texts.of(shared.notes(), np.full(series, each)))
        doubles, head = scores.reshape(-1, scores.shape[-1]).T, self._reader.head(shared, failures)
        return Frame(
            each * np.arange(series + 1), np.array(integers), doubles, texts, head
        ), failures


FUNCTION = FleetEvaluate


def _listed(invocation: Invocation) -> Iterator[tuple[str, str]]:
    """Each model, with its own options as text."""
    given = invocation.arguments["models"]
    if isinstance(given, dict):
        raise BadArgument("models must be a list, or text such as 'a; b(name=value)'.")
    text, seen = given if isinstance(given, str) else ";".join(given), set()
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


def _unusable(before: Series, actual: Series) -> str | None:
    if np.count_nonzero(~np.isnan(before)) < 2:
        return (
            "The series has fewer than two values before its first window. "
            "Lower backtest or output_length."
        )
    if np.isnan(actual).all():
        return "The series has no value in the windows that are scored."
    if np.isinf(actual).any() or np.isinf(before).any():
        return "The series holds an infinity."
    return None
