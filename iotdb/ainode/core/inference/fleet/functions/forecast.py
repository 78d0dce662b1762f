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
from ..forecast.models import note_ignored_options, validation_call
from ..quality.status import USUAL_NOTE_BYTES
from ..request.arguments import READING_PARAMETERS, ArgumentReader
from ..request.function import OK, Layout, Parameter, Routine
from ..request.invocation import Invocation
from ..request.series import SeriesRows
from ..resample.resampler import Resampler
from ..resample.row_reader import RowReader


class FleetForecast:
    parameters: ClassVar[Sequence[Parameter]] = (
        Parameter("model_id", required=True),
        Parameter("output_length", "INT64"),
        Parameter("quantiles"),
        Parameter("backtest", "INT64"),
        Parameter("align_to", "INT64"),
        *READING_PARAMETERS,
    )

    def __init__(
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._arguments = reader = ArgumentReader(invocation)
        self._row_reader = RowReader(reader)
        horizon = invocation.whole("output_length", 96, lowest=1)
        backtest = invocation.whole("backtest", 0, lowest=0)
        self._facts = facts = facts_of(model_id := invocation.text("model_id"))
        self._max_horizon = max_horizon
        self._options = options = reader.forecast_options(facts, horizon, backtest)
        self._resample_options = reader.resample_options(options.extent)
        self.layout = Layout(
            reader.roles.keys,
            reader.roles.time,
            reader.doubles,
            reader.texts,
            self._outputs(),
            result_rows=options.extent.forecast_steps,
            result_text_bytes=len(OK) + USUAL_NOTE_BYTES * options.details,
            null_texts=reader.null_texts,
            calls_per_series=options.extent.windows,
            most_series=limits.MAX_REPLY_VALUES // options.reply_values,
        )
        self.checks: Sequence[Call] = [
            validation_call(model_id, reader.model_options(facts), options, facts)
        ]

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        fleet = self._row_reader.allocate(rows)
        forecaster = Forecaster(rows.series, self._options, self._facts, self._max_horizon)
        resampler = Resampler(fleet, self._resample_options, forecaster.report)
        copied = fleet.values.nbytes * (fleet.values is not rows.doubles)
        return forecaster.working_bytes + resampler.working_bytes + copied, self._steps(
            rows, fleet, resampler, forecaster
        )

    def _outputs(self) -> list[Any]:
        options, roles = self._options, self._arguments.roles
        suffixes = [
            "",
            *map(_quantile_suffix, options.quantiles),
            *["_actual"] * (options.extent.backtest > 0),
        ]
        names = [roles.names[target] for target in self._arguments.targets]
        outputs = [
            (f"{roles.names[roles.time]}", "timestamp"),
            *[("origin", "timestamp")] * (options.extent.backtest > 0),
            *((f"{name}{suffix}", "double") for name in names for suffix in suffixes),
            ("status", "text"),
        ]
        if options.details:
            outputs += [("origin", "timestamp")] * (not options.extent.backtest)
            outputs += [("step", "text"), ("points", "integer"), ("note", "text")]
        roles.check_result(name for name, _ in outputs)
        return outputs

    def _steps(
        self, rows: Frame, fleet: SeriesRows, resampler: Resampler, forecaster: Forecaster
    ) -> Routine[tuple[Frame, Mapping[int, str]]]:
        report, (check,) = forecaster.report, self.checks
        yield from self._row_reader.read(rows, fleet, report)
        note_ignored_options(check, self._facts, report)
        yield from forecaster.forecast_all(resampler, check)
        head = report.reply_head(statuses := report.statuses(), self._arguments.stops_on_error)
        return self._result(resampler, forecaster, statuses, rows, head), statuses

    def _result(
        self,
        resampler: Resampler,
        forecaster: Forecaster,
        statuses: dict[int, str],
        rows: Frame,
        head: Any,
    ) -> Frame:
        """A series with no forecast gets one row. It has its last time, so INSERT can store it."""
        options = self._options
        horizon = options.extent.horizon
        failed = forecaster.report.failed
        length = options.extent.forecast_steps
        values = forecaster.values.reshape(
            options.columns.targets, options.columns_per_target, rows.series, length
        )
        integers = [resampler.forecast_times[:, 1:]]
        if options.extent.backtest:
            integers.append(resampler.forecast_times[:, :-1:horizon].repeat(horizon, axis=1))
        elif options.details:
            integers.append(resampler.origins[:, None].repeat(length, axis=1))
        if options.details:
            integers.append(forecaster.points.repeat(horizon).reshape(rows.series, length))
        times, counts = np.stack(integers), np.full(rows.series, length)
        if statuses:
            values.transpose(0, 2, 1, 3)[failed] = np.nan
            counts[lost := np.flatnonzero(failed.all(axis=0))] = 1
            times[:, lost] = NULL
            for n in lost.tolist():
                last = rows.integers[0, slice(*rows.offsets[n : n + 2])].max(initial=NULL)
                times[: 1 + (options.extent.backtest > 0), n] = last
            kept = np.arange(length) < counts[:, None]
            times, values = times[:, kept], values[..., kept]
            texts = [Texts.from_runs((statuses.get(n, OK) for n in range(rows.series)), counts)]
        else:
            texts = [
                Texts.from_runs([OK], [counts.sum()]) if rows.series else Texts.from_runs([], [])
            ]
        if options.details:
            texts.append(Texts.from_runs(map(resampler.step_texts.get, range(rows.series)), counts))
            texts.append(Texts.from_runs(forecaster.report.notes(), counts))
        offsets, columns = (
            np.append(0, np.cumsum(counts)),
            options.columns.targets * options.columns_per_target,
        )
        shaped = times.reshape(len(times), offsets[-1]), values.reshape(columns, offsets[-1])
        return Frame(offsets, *shaped, texts, head)


FUNCTION = FleetForecast


def _quantile_suffix(level: float) -> str:
    """0.1 gives _p10, and 0.025 gives _p2_5."""
    return f"_p{(Decimal(repr(level)) * 100).normalize():f}".replace(".", "_")
