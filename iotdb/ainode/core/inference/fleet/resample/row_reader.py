"""Reads a frame's rows as series: applies `null_values`, ranks texts, and checks the keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...api import Series
from ...wire.frame import Frame
from .. import limits
from ..quality.keys import check_unused_column
from ..quality.numbered_dates import check_numbered_dates
from ..quality.status import StatusReport
from ..quality.texts import TextColumn
from ..request.arguments import ArgumentReader
from ..request.covariate_data import CovariateColumns
from ..request.invocation import float_or_nan
from ..request.series import SeriesRows
from .categories import read_categories
from .covariate_join import CovariateJoin, RowsWithCovariates


class RowReader:
    """Reads the frames of one call as series, by that call's arguments."""

    def __init__(self, arguments: ArgumentReader) -> None:
        self._arguments = arguments

    def allocate(self, frame: Frame) -> SeriesRows:
        """Return the frame's series without reading them. Their values are ready after `read`."""
        arguments = self._arguments
        values = frame.doubles
        if arguments.covariate_data and frame.series:
            return self._allocate_with_covariates(frame, arguments.covariate_data)
        if arguments.null_texts or arguments.columns.count > len(values):
            values = np.empty((arguments.columns.count, frame.offsets[-1]))
        return SeriesRows.from_arrays(frame.integers[0], values, frame.offsets)

    def read(self, frame: Frame, fleet: SeriesRows, report: StatusReport) -> Iterator[None]:
        """Fill in the values, and check the times and the keys. Yields to pause."""
        invocation = self._arguments.invocation
        yield from check_numbered_dates(fleet.times, invocation, report)
        if fleet.values is not frame.doubles:
            yield from self._copy_values(frame, fleet)
        yield from self._read_texts(frame, fleet, report)
        for series, reason in invocation.abandoned.items():
            report.fail(series, reason)

    def _allocate_with_covariates(self, frame: Frame, columns: CovariateColumns) -> SeriesRows:
        """Add room for the joined columns, which stay NULL until the series are resampled."""
        arguments = self._arguments
        shape = arguments.columns.count, int(frame.offsets[-1])
        limits.check(shape[0] * shape[1], limits.MAX_INPUT_VALUES, "input values in one frame")
        rows = SeriesRows.from_arrays(frame.integers[0], np.full(shape, np.nan), frame.offsets)
        last_times = arguments.invocation.covariate_ends
        join = CovariateJoin(frame.attachments, columns, last_times, self._null_numbers())
        return RowsWithCovariates(**vars(rows), join=join)

    def _null_numbers(self) -> Series:
        nulls = np.array(list(map(float_or_nan, self._arguments.null_texts)))
        # A FLOAT column holds such a number rounded to float32.
        return np.append(nulls, nulls.astype(np.float32))

    def _copy_values(self, frame: Frame, fleet: SeriesRows) -> Iterator[None]:
        arguments = self._arguments
        nulls = self._null_numbers()
        columns = zip(arguments.doubles, frame.doubles, strict=True)
        for index, (column, values) in enumerate(columns):
            missing = np.isin(values, nulls) & (not arguments.roles.is_boolean(column))
            fleet.values[index] = np.where(missing, np.nan, values)
            yield None

    def _read_texts(self, frame: Frame, fleet: SeriesRows, report: StatusReport) -> Iterator[None]:
        """Read the text covariates, and then check the columns that may be forgotten keys."""
        arguments = self._arguments
        columns = (TextColumn(texts, frame.offsets) for texts in frame.texts)
        column_count = arguments.columns.count
        for column in range(column_count - len(arguments.categories), column_count):
            name = arguments.columns.name(column)
            yield from read_categories(next(columns), name, fleet, column, report)
            yield None
        sql = arguments.invocation.sql
        # One column may be left over, which holds the regions for `holidays`.
        for key, texts in zip(arguments.possible_keys, columns, strict=False):
            yield from check_unused_column(
                texts, arguments.roles.names[key], fleet.times, sql, report
            )
            yield None
