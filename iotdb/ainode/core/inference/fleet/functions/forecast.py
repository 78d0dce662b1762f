"""`fleet_forecast`. docs/user-guide/fleet-reference.md is its manual."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np

from ...api import InvalidRequest, ModelFacts
from ...api.call import Call
from ...wire.frame import NULL, Frame, Texts
from .. import limits
from ..columns import ColumnRoles
from ..forecaster import Forecaster
from ..function import Layout, Parameter, Routine
from ..invocation import BadArgument, Invocation, TimeScale
from ..series import Arguments, Fleet

OK = "ok"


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
    )

    def __init__(
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._abandoned = invocation.abandoned
        self._roles = roles = ColumnRoles(invocation)
        covariates, targets = roles.numbers("covariates"), roles.numbers("targets")
        if not targets and (invocation.sql or "targets" not in invocation.arguments):
            targets = roles.other_numbers()
        if not targets:
            raise BadArgument(
                "There is no numeric column to forecast, besides the keys and covariates. "
                f"The data has {roles.listed()}."
            )
        self._horizon = horizon = invocation.whole("output_length", 96, lowest=1)
        times = invocation.times or TimeScale()
        self._given = given = Arguments(
            len(targets),
            len(covariates),
            invocation.levels("quantiles"),
            invocation.whole("backtest", 0, lowest=0),
            times.ticks_per_second,
            *invocation.duration("output_interval"),
            invocation.time("output_start_time"),
            times.zone or "",
        )
        self.layout = Layout(
            roles.keys,
            roles.time,
            [*targets, *covariates],
            roles.labels(),
            self._outputs(targets),
            result_rows=given.windows * horizon,
            result_text_bytes=len(OK),
            most_series=limits.MAX_REPLY_VALUES // given.reply_values(horizon),
        )
        model_id, options = invocation.text("model_id"), invocation.options("model_options")
        facts = facts_of(model_id)
        if facts.labels_rows:
            raise InvalidRequest(
                f"Model {model_id} is a detector, not a forecaster: it labels one series, "
                "through CALL INFERENCE or CLASSIFY. For a fleet's anomalies, run a backtest with "
                "quantiles, which shows the values that lie outside their band."
            )
        self._facts, self._max_horizon = facts, max_horizon
        together = given.targets if facts.forecasts_jointly(horizon) else 1
        empty = np.empty((together + given.covariates, 0))
        check = Call(model_id, empty, [], [], options, given.covariates, None, given.quantiles)
        self.checks: Sequence[Call] = [check]

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, int]]]:
        fleet = Fleet(self._given, rows.integers[0], rows.doubles, rows.offsets)
        forecaster = Forecaster(fleet, self._horizon, self._facts, self._max_horizon)
        return forecaster.working_bytes, self._steps(rows, forecaster)

    def _outputs(self, targets: list[int]) -> list[Any]:
        names, backtest = self._roles.names, self._given.backtest > 0
        suffixes = ["", *map(_quantile_suffix, self._given.quantiles), *["_actual"] * backtest]
        outputs = [
            (f"{names[self._roles.time]}", "timestamp"),
            *[("origin", "timestamp")] * backtest,
            *((f"{names[target]}{suffix}", "double") for target in targets for suffix in suffixes),
            ("status", "text"),
        ]
        self._roles.check_result(name for name, _ in outputs)
        return outputs

    def _steps(self, rows: Frame, forecaster: Forecaster) -> Routine[tuple[Frame, int]]:
        for column, labels in zip(self.layout.texts, rows.texts, strict=True):
            for series in _changing(labels, rows):
                forecaster.fail(
                    series,
                    f"The column {self._roles.names[column]} changes within this series. Add it to "
                    "ORDER BY if it tells series apart, or leave it out of data.",
                )
            yield None
        for series, reason in self._abandoned.items():
            forecaster.fail(series, reason)
        yield from forecaster.steps(self.checks[0])
        return _result(forecaster.forecasts(), forecaster.failures, rows), len(forecaster.failures)


FUNCTION = FleetForecast


def _quantile_suffix(level: float) -> str:
    """0.1 gives _p10, and 0.025 gives _p2_5."""
    return f"_p{(Decimal(repr(level)) * 100).normalize():f}".replace(".", "_")


def _changing(labels: Texts, rows: Frame) -> list[int]:
    """The series inside which a run ends."""
    ends = np.cumsum(labels.counts)
    series = rows.offsets.searchsorted(ends, "right") - 1
    return np.unique(series[rows.offsets[series] != ends]).tolist()


def _result(forecasts: Frame, failures: dict[int, str], rows: Frame) -> Frame:
    """A series that failed gets one row. It has its last time, so that INSERT INTO can store it."""
    times, values, counts = forecasts.integers, forecasts.doubles, np.diff(forecasts.offsets)
    if failed := sorted(failures):
        lasts = [
            rows.integers[0, slice(*rows.offsets[n : n + 2])].max(initial=NULL) for n in failed
        ]
        places = forecasts.offsets[failed]
        times, values = np.insert(times, places, lasts, 1), np.insert(values, places, np.nan, 1)
        counts = np.maximum(counts, 1)
        statuses = Texts.of((failures.get(n, OK) for n in range(rows.series)), counts)
    else:
        statuses = Texts.of([OK], [counts.sum()]) if rows.series else Texts.of([], [])
    return Frame(np.append(0, np.cumsum(counts)), times, values, [statuses])
