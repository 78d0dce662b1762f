"""Reads the arguments, and then the rows, that every function which forecasts has in common."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...api import ModelFacts
from ...api.errors import printable
from ...api.limits import MAX_POINTS
from ...wire.frame import Frame
from .. import limits
from ..quality import keys
from ..quality.numbered_dates import refuse_numbered_dates
from ..quality.status import Report
from ..resample import categories
from .columns import ColumnRoles
from .function import Parameter
from .invocation import BadArgument, Invocation, TimeScale, number
from .options import AGGREGATES, FILLS, Arguments
from .series import Fleet

_CONTEXT = "context_length"
READING_PARAMETERS = (
    *map(Parameter, ["targets", "covariates", "known_covariates", "timecol", "model_options"]),
    *map(
        Parameter, ["aggregate", "fill", "null_values", "bounds", "point", "calendar", "on_error"]
    ),
    *(Parameter(name, "INT64") for name in ["output_interval", _CONTEXT, "max_staleness"]),
    Parameter("output_start_time", "TIMESTAMP"),
    Parameter("counter", "BOOLEAN"),
    Parameter("details", "BOOLEAN"),
)
"""For a new function. fleet_forecast has them in the order in which it was released."""


class FleetReader:
    """Raises InvalidRequest."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._stops = invocation.choice("on_error", ["row", "fail"]) == "fail"
        self.roles = roles = ColumnRoles(invocation)
        covariates = roles.covariates("covariates")
        self._known = roles.covariates("known_covariates", also=covariates)
        covariates += [column for column in self._known if column not in covariates]
        self._categories = roles.texts_among(covariates)
        self._covariates = [column for column in covariates if column not in self._categories]
        self.targets = roles.numbers("targets")
        guessed = not self.targets and (invocation.sql or "targets" not in invocation.arguments)
        if not (targets := roles.other_numbers() if guessed else self.targets):
            raise BadArgument(
                "There is no numeric column to forecast, besides the keys and covariates. "
                f"The data has {roles.listed()}."
            )
        self.targets, self.doubles = targets, [*targets, *self._covariates]
        # Whoever says how rows combine expects several at one time.
        combines = "aggregate" in invocation.arguments and not invocation.sql
        self._labels = [] if combines else roles.labels(targets * (guessed and len(targets) > 1))
        self.texts = [*self._categories, *self._labels]
        self.null_texts = invocation.words("null_values")
        for word in self.null_texts if invocation.sql else ():
            if math.isnan(number(word)) and word.lower() != "nan":
                raise BadArgument(f"null_values must be numbers, not '{printable(word)}'.")

    def arguments(self, facts: ModelFacts, context: int = limits.CONTEXT_STEPS) -> Arguments:
        call, times = self._invocation, self._invocation.times or TimeScale()
        columns = [*self.doubles, *self._categories]
        if call.duration("max_staleness") and not call.text("output_start_time"):
            raise BadArgument("max_staleness needs an output_start_time, such as now().")
        return Arguments(
            targets=len(self.targets),
            covariates=len(columns) - len(self.targets),
            categories=len(self._categories),
            known=tuple(columns.index(column) - len(self.targets) for column in self._known),
            names=tuple(self.roles.listed([column]) for column in columns),
            quantiles=call.levels("quantiles"),
            mean=call.choice("point", ["median", "mean"]) == "mean",
            bounds=call.bounds("bounds"),
            backtest=call.whole("backtest", 0, lowest=0),
            context=min(self._context(context), facts.points_read(MAX_POINTS, {})),
            ticks_per_second=times.ticks_per_second,
            zone=times.zone or "",
            interval=call.duration("output_interval"),
            start_time=call.time("output_start_time"),
            align_to=call.duration("align_to"),
            max_staleness=call.duration("max_staleness"),
            aggregate=call.choice("aggregate", AGGREGATES),
            fill=call.choice("fill", FILLS) or "gap",
            counter=call.flag("counter"),
            calendar=call.choice("calendar", ["auto", "continuous"]) != "continuous",
            details=call.flag("details"),
        )

    def options(self, facts: ModelFacts) -> dict[str, str]:
        """For the model, which may not know the one that we read for it."""
        options, readers = self._invocation.options("model_options"), facts.option_readers()
        passes = readers is None or _CONTEXT in readers
        return {name: text for name, text in options.items() if passes or name.lower() != _CONTEXT}

    def fleet(self, rows: Frame, given: Arguments) -> Fleet:
        """Quick. Its values are ready once `read` has run."""
        copies = self.null_texts or self._categories
        values = np.empty((given.columns, rows.offsets[-1])) if copies else rows.doubles
        return Fleet(given, rows.integers[0], values, rows.offsets)

    def read(self, rows: Frame, fleet: Fleet, report: Report) -> Iterator[None]:
        """Yields after each column."""
        if (scale := self._invocation.times) and scale.numbers:
            refuse_numbered_dates(fleet.times, scale)
        if fleet.values is not rows.doubles:
            nulls = np.array(list(map(number, self.null_texts)))
            # A FLOAT column holds the nearest that it can.
            nulls = np.append(nulls, nulls.astype(np.float32))
            for place, (column, values) in enumerate(zip(self.doubles, rows.doubles, strict=True)):
                missing = np.isin(values, nulls) & (not self.roles.is_boolean(column))
                fleet.values[place] = np.where(missing, np.nan, values)
                yield None
            for place, texts in enumerate(rows.texts[: len(self._categories)], len(self.doubles)):
                fleet.values[place] = categories.numbered(texts)
                yield None
        yield from self._check_keys(rows, report)

    def head(self, report: Report, statuses: Mapping[int, str]) -> dict[str, Any]:
        """Of the reply."""
        error = {"error": min(statuses.items())} if self._stops and statuses else {}
        return report.doubts() | error

    def _check_keys(self, rows: Frame, report: Report) -> Iterator[None]:
        sql = self._invocation.sql
        for column, labels in zip(self._labels, rows.texts[len(self._categories) :], strict=True):
            changes = f"The column {self.roles.names[column]} changes within this series. Add it to"
            if sql:
                advice = "ORDER BY if it tells series apart, or leave it out of data."
                report.fail_each(keys.changes_within(labels, rows), f"{changes} {advice}")
            else:
                sure, maybe = keys.side_by_side(labels, rows)
                advice = "keys if it tells series apart, or else set aggregate."
                report.fail_each(sure, f"{changes} {advice}")
                report.note(maybe, f"{changes} {advice}", doubt="key")
            yield None
        for series, reason in self._invocation.abandoned.items():
            report.fail(series, reason)

    def _context(self, default: int) -> int:
        call = self._invocation
        options = call.options("model_options").items()
        texts = [text for name, text in options if name.lower() == _CONTEXT]
        option = int(texts[-1]) if texts and re.fullmatch("0*[1-9][0-9]{0,8}", texts[-1]) else 0
        if texts and not option:
            raise BadArgument(f"Option {_CONTEXT} must be a whole number from 1 up.")
        steps = call.whole(_CONTEXT, max(option, 2) if option else default, lowest=2)
        if option and steps != max(option, 2):
            raise BadArgument(f"{_CONTEXT} is given twice, with different values.")
        return steps
