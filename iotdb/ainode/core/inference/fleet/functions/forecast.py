"""`fleet_forecast`. docs/user-guide/fleet-reference.md is its manual."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np

from ...api import ModelFacts
from ...api.call import Call
from ...wire.frame import NULL, Frame, Texts
from .. import limits
from ..forecast.forecaster import Forecaster
from ..forecast.models import check_of, note_ignored_options
from ..quality.status import USUAL_NOTE_BYTES
from ..request.arguments import FleetReader
from ..request.function import OK, Layout, Parameter, Routine
from ..request.invocation import Invocation
from ..request.series import Fleet
from ..resample.resampler import Grids


class FleetForecast:
    parameters: ClassVar[Sequence[Parameter]] = (
        Parameter("model_id", required=True),
        Parameter("targets"),
        Parameter("covariates"),
        Parameter("output_length", "INT64"),
        Parameter("quantiles"),
        Parameter("output_interval", "INT64"),
        Parameter("output_start_time", "TIMESTAMP"),
        Parameter("backtest", "INT64"),
        Parameter("timecol"),
        Parameter("model_options"),
        Parameter("aggregate"),
        Parameter("fill"),
        Parameter("counter", "BOOLEAN"),
        Parameter("null_values"),
        Parameter("bounds"),
        Parameter("point"),
        Parameter("calendar"),
        Parameter("context_length", "INT64"),
        Parameter("known_covariates"),
        Parameter("align_to", "INT64"),
        Parameter("max_staleness", "INT64"),
        Parameter("on_error"),
        Parameter("details", "BOOLEAN"),
    )

    def __init__(
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._reader = reader = FleetReader(invocation)
        self._horizon = horizon = invocation.whole("output_length", 96, lowest=1)
        self._facts = facts = facts_of(model_id := invocation.text("model_id"))
        self._given, self._max_horizon = reader.arguments(facts), max_horizon
        given = self._given
        self.layout = Layout(
            reader.roles.keys,
            reader.roles.time,
            reader.doubles,
            reader.texts,
            self._outputs(),
            result_rows=given.windows * horizon,
            result_text_bytes=len(OK) + USUAL_NOTE_BYTES * given.details,
            null_texts=reader.null_texts,
            calls_per_series=given.windows,
            most_series=limits.MAX_REPLY_VALUES // given.reply_values(horizon),
        )
        self.checks: Sequence[Call] = [
            check_of(model_id, reader.options(facts), given, facts, horizon)
        ]

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        fleet = self._reader.fleet(rows, self._given)
        forecaster = Forecaster(
            rows.series, self._given, self._horizon, self._facts, self._max_horizon
        )
        grids = Grids(fleet, self._horizon, forecaster.report)
        copied = fleet.values.nbytes * (fleet.values is not rows.doubles)
        return forecaster.working_bytes + grids.working_bytes + copied, self._steps(
            rows, fleet, grids, forecaster
        )

    def _outputs(self) -> list[Any]:
        given, roles = self._given, self._reader.roles
        suffixes = [
            "",
            *map(_quantile_suffix, given.quantiles),
            *["_actual"] * (given.backtest > 0),
        ]
        names = [roles.names[target] for target in self._reader.targets]
        outputs = [
            (f"{roles.names[roles.time]}", "timestamp"),
            *[("origin", "timestamp")] * (given.backtest > 0),
            *((f"{name}{suffix}", "double") for name in names for suffix in suffixes),
            ("status", "text"),
        ]
        if given.details:
            outputs += [("origin", "timestamp")] * (not given.backtest)
            outputs += [("step", "text"), ("points", "integer"), ("note", "text")]
        roles.check_result(name for name, _ in outputs)
        return outputs

    def _steps(
        self, rows: Frame, fleet: Fleet, grids: Grids, forecaster: Forecaster
    ) -> Routine[tuple[Frame, Mapping[int, str]]]:
        report, (check,) = forecaster.report, self.checks
        yield from self._reader.read(rows, fleet, report)
        note_ignored_options(check, self._facts, report)
        yield from forecaster.forecast_all(grids, check)
        head = self._reader.head(report, statuses := report.statuses())
        return self._result(grids, forecaster, statuses, rows, head), statuses

    def _result(
        self, grids: Grids, done: Forecaster, statuses: dict[int, str], rows: Frame, head: Any
    ) -> Frame:
        """A series with no forecast gets one row. It has its last time, so INSERT can store it."""
        given, horizon, failed = self._given, self._horizon, done.report.failed
        length = given.windows * horizon
        values = done.values.reshape(given.targets, given.columns_per_target, rows.series, length)
        integers = [grids.times[:, 1:]]
        if given.backtest:
            integers.append(grids.times[:, :-1:horizon].repeat(horizon, axis=1))
        elif given.details:
            integers.append(grids.origins[:, None].repeat(length, axis=1))
        if given.details:
            integers.append(done.points.repeat(horizon).reshape(rows.series, length))
        times, counts = np.stack(integers), np.full(rows.series, length)
        if statuses:
            values.transpose(0, 2, 1, 3)[failed] = np.nan
            counts[lost := np.flatnonzero(failed.all(axis=0))] = 1
            times[:, lost] = NULL
            for n in lost.tolist():
                last = rows.integers[0, slice(*rows.offsets[n : n + 2])].max(initial=NULL)
                times[: 1 + (given.backtest > 0), n] = last
            kept = np.arange(length) < counts[:, None]
            times, values = times[:, kept], values[..., kept]
            texts = [Texts.of((statuses.get(n, OK) for n in range(rows.series)), counts)]
        else:
            texts = [Texts.of([OK], [counts.sum()]) if rows.series else Texts.of([], [])]
        if given.details:
            texts.append(Texts.of(map(grids.step_texts.get, range(rows.series)), counts))
            texts.append(Texts.of(done.report.notes(), counts))
        offsets, columns = np.append(0, np.cumsum(counts)), given.targets * given.columns_per_target
        shaped = times.reshape(len(times), offsets[-1]), values.reshape(columns, offsets[-1])
        return Frame(offsets, *shaped, texts, head)


FUNCTION = FleetForecast


def _quantile_suffix(level: float) -> str:
    """0.1 gives _p10, and 0.025 gives _p2_5."""
    return f"_p{(Decimal(repr(level)) * 100).normalize():f}".replace(".", "_")
