"""Reads a frame's rows as series: applies `null_values`, numbers texts and checks the keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...wire.frame import Frame
from ..quality import keys
from ..quality.numbered_dates import refuse_numbered_dates
from ..quality.status import StatusReport
from ..request.arguments import ArgumentReader
from ..request.invocation import number
from ..request.series import SeriesRows
from . import categories


class RowReader:
    """Serves all the frames of one call."""

    def __init__(self, arguments: ArgumentReader) -> None:
        self._arguments = arguments

    def allocate(self, frame: Frame) -> SeriesRows:
        """Returns at once. The values are ready when `read` has run."""
        arguments = self._arguments
        values = frame.doubles
        if arguments.null_texts or arguments.categories:
            values = np.empty((arguments.columns.count, frame.offsets[-1]))
        return SeriesRows.from_arrays(frame.integers[0], values, frame.offsets)

    def read(self, frame: Frame, fleet: SeriesRows, report: StatusReport) -> Iterator[None]:
        """Fills in the values, and yields after each column. Raises InvalidRequest."""
        invocation = self._arguments.invocation
        if invocation.times and invocation.times.numbers:
            refuse_numbered_dates(fleet.times.ticks, invocation.times)
        if fleet.values is not frame.doubles:
            yield from self._copy_values(frame, fleet)
        yield from self._check_keys(frame, report)
        for series, reason in invocation.abandoned.items():
            report.fail(series, reason)

    def _copy_values(self, frame: Frame, fleet: SeriesRows) -> Iterator[None]:
        arguments = self._arguments
        nulls = np.array(list(map(number, arguments.null_texts)))
        # A FLOAT column holds the nearest that it can.
        nulls = np.append(nulls, nulls.astype(np.float32))
        for index, (column, values) in enumerate(
            zip(arguments.doubles, frame.doubles, strict=True)
        ):
            missing = np.isin(values, nulls) & (not arguments.roles.is_boolean(column))
            fleet.values[index] = np.where(missing, np.nan, values)
            yield None
        category_texts = frame.texts[: len(arguments.categories)]
        for index, texts in enumerate(category_texts, len(arguments.doubles)):
            fleet.values[index] = categories.numbered(texts)
            yield None

    def _check_keys(self, frame: Frame, report: StatusReport) -> Iterator[None]:
        arguments = self._arguments
        label_texts = frame.texts[len(arguments.categories) :]
        for column, labels in zip(arguments.labels, label_texts, strict=True):
            name = arguments.roles.names[column]
            changes = f"The column {name} changes within this series. Add it to"
            if arguments.invocation.sql:
                advice = "ORDER BY if it tells series apart, or leave it out of data."
                report.fail_many(keys.changes_within(labels, frame), f"{changes} {advice}")
            else:
                sure, maybe = keys.side_by_side(labels, frame)
                advice = "keys if it tells series apart, or else set aggregate."
                report.fail_many(sure, f"{changes} {advice}")
                report.note(maybe, f"{changes} {advice}", warning="key")
            yield None
