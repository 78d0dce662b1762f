"""Reads the arguments that `fleet_forecast`, `fleet_evaluate` and `fleet_detect` share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...api import ModelFacts
from ...api.errors import printable
from ...api.limits import MAX_POINTS
from .. import limits
from .columns import ColumnRoles
from .covariate_data import COVARIATE_DATA, CovariateColumns
from .function import Layout, OutputColumn, Parameter
from .holidays import HolidayArgument
from .invocation import BadArgument, Invocation, TimeScale
from .null_values import read_null_values
from .options import AGGREGATES, FILLS, ColumnSpec, Extent, ForecastOptions, ResampleOptions

CONTEXT_OPTION = "context_length"
# A model needs at least two values.
_MIN_CONTEXT = 2

READING_PARAMETERS = (
    Parameter("targets"),
    Parameter("covariates"),
    Parameter("known_covariates"),
    Parameter("timecol"),
    Parameter("model_options"),
    Parameter("aggregate"),
    Parameter("fill"),
    Parameter("null_values"),
    Parameter("bounds"),
    Parameter("point"),
    Parameter("calendar"),
    Parameter("on_error"),
    Parameter("output_interval", "INT64"),
    Parameter(CONTEXT_OPTION, "INT64"),
    Parameter("max_staleness", "INT64"),
    Parameter("output_start_time", "TIMESTAMP"),
    Parameter("counter", "BOOLEAN"),
    Parameter("details", "BOOLEAN"),
    Parameter(COVARIATE_DATA),
    Parameter("holidays"),
)
"""The shared parameters. SQL may pass them by position, so their order must not change."""


class _Covariates(NamedTuple):
    """The positions of a call's covariates, by their type and the table that they come from."""

    numbers: list[int]
    texts: list[int]
    joined_numbers: list[int]
    """The numeric and boolean columns of `covariate_data`."""
    joined_texts: list[int]
    known: list[int]
    """Those of all the above that `known_covariates` names."""


class ArgumentReader:
    """Gives each column of the data its role, and builds the call's options and layout.

    Its lists of columns hold positions in the caller's data. It raises InvalidRequest.
    """

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.stops_on_error = invocation.choice("on_error", ["row", "fail"]) == "fail"
        self.roles = ColumnRoles(invocation)

        # The covariates are taken first, because the targets default to all that is left.
        covariates = self._take_covariates()
        self.categories = covariates.texts
        """The text covariates of the data."""
        named_targets = self.roles.take_numbers("targets")
        self.targets = named_targets or self._take_default_targets()
        self.doubles = [*self.targets, *covariates.numbers]
        """The columns that the client sends as numbers."""

        self.holidays = HolidayArgument.from_invocation(invocation, self.roles)
        region_column = self.holidays.column if self.holidays else None
        possible_keys = self._possible_keys(targets_are_named=bool(named_targets))
        self.possible_keys = [column for column in possible_keys if column != region_column]
        """The columns that may be keys which the caller forgot to name."""
        self.texts = [*self.categories, *self.possible_keys]
        """The columns that the client sends as text."""
        if region_column is not None and region_column not in self.texts:
            self.texts.append(region_column)
        self.null_texts, self._finds_sentinels = read_null_values(invocation)

        series_columns = [
            *self.doubles,
            *covariates.joined_numbers,
            *covariates.joined_texts,
            *covariates.texts,
        ]
        self.columns = self._column_spec(series_columns, covariates)
        self.covariate_data = self._covariate_columns(series_columns, covariates)

    def layout(self, outputs: Sequence[OutputColumn], **sizes: int) -> Layout:
        """Build the call's layout. `sizes` are the fields of `Layout` that bound the result."""
        if self.covariate_data:
            # The join adds columns to each row, so fewer rows fit in a frame.
            most_rows = limits.MAX_INPUT_VALUES // self.columns.count
            sizes["most_rows"] = min(sizes.get("most_rows", most_rows), most_rows)
        return Layout(
            self.roles.keys,
            self.roles.time,
            self.doubles,
            self.texts,
            outputs,
            null_texts=self.null_texts,
            covariate_data=self.covariate_data.layout if self.covariate_data else None,
            **sizes,
        )

    def resample_options(self, extent: Extent) -> ResampleOptions:
        """Build the options that say how rows are put on a time grid."""
        call = self.invocation
        scale = call.times or TimeScale()
        if call.duration("max_staleness") and not call.text("output_start_time"):
            raise BadArgument("max_staleness needs an output_start_time, such as now().")
        return ResampleOptions(
            self.columns,
            extent,
            details=call.flag("details"),
            ticks_per_second=scale.ticks_per_second,
            zone=scale.zone or "",
            interval=call.duration("output_interval"),
            start_time=call.time("output_start_time"),
            align_to=call.duration("align_to"),
            max_staleness=call.duration("max_staleness"),
            aggregate=call.choice("aggregate", AGGREGATES),
            fill=call.choice("fill", FILLS),
            counter=call.flag("counter"),
            finds_sentinels=self._finds_sentinels,
            calendar=call.choice("calendar", ["auto", "continuous"]) != "continuous",
            sql=call.sql,
        )

    def forecast_options(
        self,
        facts: ModelFacts,
        horizon: int,
        backtest: int = 0,
        default_context: int = limits.CONTEXT_STEPS,
    ) -> ForecastOptions:
        """Build the options that say what one model reads, and what is asked of it."""
        call = self.invocation
        context = min(self._context_length(default_context), facts.points_read(MAX_POINTS, {}))
        return ForecastOptions(
            self.columns,
            Extent(horizon, backtest, context),
            details=call.flag("details"),
            quantiles=call.quantile_levels("quantiles"),
            mean=call.choice("point", ["median", "mean"]) == "mean",
            bounds=call.bounds("bounds"),
            finds_running_totals=not call.flag("counter"),
            sql=call.sql,
        )

    def _take_covariates(self) -> _Covariates:
        roles = self.roles
        covariates = roles.take_covariates("covariates")
        # Unless the caller names some columns of `covariate_data`, all of them are used.
        if not any(map(roles.is_joined, covariates)):
            covariates += roles.take_remaining_joined()
        known = roles.take_covariates("known_covariates", may_repeat=covariates)
        covariates += [column for column in known if column not in covariates]
        texts = roles.texts_among(covariates)
        numbers = [column for column in covariates if column not in texts]
        return _Covariates(
            numbers=[column for column in numbers if not roles.is_joined(column)],
            texts=[column for column in texts if not roles.is_joined(column)],
            joined_numbers=[column for column in numbers if roles.is_joined(column)],
            joined_texts=[column for column in texts if roles.is_joined(column)],
            known=known,
        )

    def _take_default_targets(self) -> list[int]:
        """Take every numeric column that has no role yet."""
        # In Python, `targets=[]` asks for no targets. It does not ask for the default.
        uses_default = self.invocation.sql or "targets" not in self.invocation.arguments
        targets = self.roles.take_remaining_numbers() if uses_default else []
        if not targets:
            raise BadArgument(
                "There is no numeric column to forecast, besides the keys and covariates. "
                f"The data has {self.roles.format_names()}."
            )
        return targets

    def _possible_keys(self, targets_are_named: bool) -> list[int]:
        # A Python caller who says how rows combine expects several rows at one time.
        if "aggregate" in self.invocation.arguments and not self.invocation.sql:
            return []
        # One of several default targets may really be a numeric key.
        if not targets_are_named and len(self.targets) > 1:
            return self.roles.possible_keys(default_targets=self.targets)
        return self.roles.possible_keys(default_targets=[])

    def _column_spec(self, series_columns: list[int], covariates: _Covariates) -> ColumnSpec:
        covariate_columns = series_columns[len(self.targets) :]
        return ColumnSpec(
            targets=len(self.targets),
            covariates=len(covariate_columns),
            categories=len(covariates.texts) + len(covariates.joined_texts),
            known_covariates=tuple(map(covariate_columns.index, covariates.known)),
            names=tuple(self.roles.format_names([column]) for column in series_columns),
        )

    def _covariate_columns(
        self, series_columns: list[int], covariates: _Covariates
    ) -> CovariateColumns | None:
        roles = self.roles
        layout = roles.covariate_layout(covariates.joined_numbers, covariates.joined_texts)
        if not layout:
            if COVARIATE_DATA in self.invocation.arguments:
                raise BadArgument(
                    f"{COVARIATE_DATA} has no columns. Give it a time and at least one covariate."
                )
            return None
        joined_columns = [*covariates.joined_numbers, *covariates.joined_texts]
        return CovariateColumns(
            layout,
            indices=tuple(map(series_columns.index, joined_columns)),
            booleans=tuple(map(roles.is_boolean, covariates.joined_numbers)),
            key_names=roles.format_names(roles.keys[index] for index in layout["data_keys"]),
        )

    def _context_length(self, default: int) -> int:
        """Return the steps to read, from `context_length` as an argument or as a model option."""
        from_option = self._context_length_option()
        steps = self.invocation.integer(CONTEXT_OPTION, from_option or default, _MIN_CONTEXT)
        if from_option and steps != from_option:
            raise BadArgument(
                f"{CONTEXT_OPTION} is given twice, with different values: {steps} as an argument "
                f"and {from_option} as a model option. Leave one out."
            )
        return steps

    def _context_length_option(self) -> int | None:
        options = self.invocation.options("model_options")
        texts = [text for name, text in options.items() if name.lower() == CONTEXT_OPTION]
        if not texts:
            return None
        if not re.fullmatch("0*[1-9][0-9]{0,8}", texts[-1]):
            raise BadArgument(
                f"Option {CONTEXT_OPTION} must be a whole number from 1 up, "
                f"not '{printable(texts[-1])}'."
            )
        return max(int(texts[-1]), _MIN_CONTEXT)
