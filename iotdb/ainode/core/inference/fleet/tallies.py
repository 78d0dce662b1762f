"""Records the outcome of each series in one slice of `ainode-batching run`.

An INSERT tells its caller only how many rows it wrote. So the run gives each statement a name,
and afterwards asks the node for the tally of that name. It gets a JSON object with these fields, in
which a series is known by the list of its key values:

- `keys`, `outputs`, `model_versions`: the call's key names, result columns and models.
- `covariate_layout`, `covariate_columns`: what the call reads of `covariate_data`.
- `query_timeout_ms`: the DataNode's query timeout.
- `series`, `doubtful`: the series by their status, and by their data warning. After 500 distinct
  texts, the numbers in any further ones become `#`.
- `anomalous`, `empty`: the series with an alarm, and those that are ok but gave no row.
- `rows`, `result_rows`, `failure_rows`: how many rows came in, how many went out, and how many of
  those belong to failed series.
- `time_range`: the first and the last time among the rows of the series that are ok.
- `findings`: the summary for the run's report. See `findings.py`.
- `loading`: the models that were not serving yet at the latest chunk, which explains a timeout.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..api.errors import printable
from ..wire.frame import Frame, Texts
from .findings import Findings, Key, SeriesFindings
from .request.function import OK, Parameter

SLICE_PARAMETER = Parameter("run_slice")
"""The parameter that names a slice: the run's name, a slash, and a text unique to the statement.

Every function takes it. If the run's table has a TTL, the name ends in `@OLDEST_MS,FAILURE_MS`,
which `expiry.py` reads.
"""

DOUBTFUL_NOTES = "doubtful_notes"
"""The field of a result's head that lists each series with a data warning, as [number, note]."""

# A tally is forgotten once it is read. Nobody reads that of a failed statement, so tallies are also
# dropped when they are too many or idle.
_MAX_TALLIES = 256
_IDLE_S = 3600
# A tally must fit in one of IoTDB's blocks, so any further statuses and notes are merged by kind.
_MAX_EXACT_TEXTS = 500


class _Chunk(NamedTuple):
    """One answered request. Its series are known by their indices in `keys`."""

    keys: list[Key]
    input_rows: list[int]
    result_rows: list[int]
    statuses: Mapping[int, str]
    head: Mapping[str, Any]
    findings: Mapping[int, SeriesFindings]
    time_range: list[int]


class Tally:
    """The outcome of each series of one statement. A chunk that is answered twice counts once."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        """`description` holds the fields about the call, which `as_json` passes on unchanged."""
        self.last_update_s = time.monotonic()
        self.loading_models: Sequence[str] = ()
        """The models that were not serving yet when the latest chunk arrived."""
        self._description = description
        # Two threads may add at once, so chunks are only appended, and merged when they are read.
        self._chunks: list[_Chunk] = []

    def add(
        self,
        rows: Frame,
        key_columns: Sequence[Texts],
        result: Frame,
        statuses: Mapping[int, str],
        has_times: bool,
        findings: Mapping[int, SeriesFindings] | None = None,
    ) -> None:
        """Record one answered chunk. With `has_times`, the result's first column is its time."""
        result_rows = np.diff(result.offsets)
        is_ok = np.ones(rows.series, bool)
        is_ok[list(statuses)] = False
        time_range = []
        if has_times:
            times = result.integers[0][is_ok.repeat(result_rows)]
            if len(times):
                time_range = [int(times.min()), int(times.max())]
        chunk = _Chunk(
            keys=_series_keys(rows, key_columns),
            input_rows=np.diff(rows.offsets).tolist(),
            result_rows=result_rows.tolist(),
            statuses=statuses,
            head=dict(result.head),
            findings=findings or {},
            time_range=time_range,
        )
        self._chunks.append(chunk)
        self.last_update_s = time.monotonic()

    def as_json(self) -> dict[str, Any]:
        """Merge the chunks, and return the fields that the module's docstring lists."""
        input_rows: dict[Key, int] = {}
        result_rows: dict[Key, int] = {}
        failures: dict[Key, str] = {}
        doubts: dict[Key, str] = {}
        # This dict serves as an ordered set.
        anomalous: dict[Key, None] = {}
        findings: dict[Key, SeriesFindings] = {}
        times: list[int] = []
        for chunk in self._chunks.copy():
            keys = chunk.keys
            input_rows.update(zip(keys, chunk.input_rows, strict=True))
            result_rows.update(zip(keys, chunk.result_rows, strict=True))
            # A series that is answered again has the outcome of its last answer.
            for key in failures.keys() & keys:
                del failures[key]
            for series, status in chunk.statuses.items():
                failures[keys[series]] = status
            for series, note in chunk.head.get(DOUBTFUL_NOTES, ()):
                doubts[keys[series]] = note
            for series in chunk.head.get("anomalous", ()):
                anomalous[keys[series]] = None
            for series, series_findings in chunk.findings.items():
                findings[keys[series]] = series_findings
            times += chunk.time_range
        keys_by_status = _keys_by_text(failures)
        ok_keys = [key for key in input_rows if key not in failures]
        if ok_keys:
            keys_by_status[OK] = ok_keys
        return {
            **self._description,
            "series": keys_by_status,
            "doubtful": _keys_by_text(doubts),
            "anomalous": list(anomalous),
            "findings": Findings.from_series(findings, doubts).as_json(),
            "loading": list(self.loading_models),
            "empty": [key for key in ok_keys if not result_rows[key]],
            "rows": sum(input_rows.values()),
            "result_rows": sum(result_rows.values()),
            "failure_rows": sum(result_rows[key] for key in failures),
            "time_range": [min(times), max(times)] if times else [],
        }


_open: dict[str, Tally] = {}
"""The tallies that have not been read yet, by the name of their slice, with the oldest first."""


def begin(run_slice: str, **description: Any) -> None:
    """Open a tally, and forget any that are idle or too many.

    Only a statement's first request opens one. So if the node restarts during a statement, the run
    finds no tally at all, rather than one that lacks some series.
    """
    newest_first = reversed(_open.copy().items())
    for count, (name, tally) in enumerate(newest_first, start=1):
        if count >= _MAX_TALLIES or time.monotonic() > tally.last_update_s + _IDLE_S:
            del _open[name]
    _open[run_slice] = Tally(description)


def find(run_slice: str) -> Tally | None:
    """Return the open tally of that name."""
    return _open.get(run_slice)


def take(run_slice: str) -> Tally | None:
    """Return the open tally of that name, and forget it."""
    return _open.pop(run_slice, None)


def run_name(run_slice: str) -> str:
    """Return the name of the run that a slice belongs to."""
    return printable(run_slice.rpartition("/")[0])


def status_without_numbers(status: str) -> str:
    """Return a status without its numbers and dates, which is the same for all of its kind."""
    return re.sub(r"-?[0-9]+([,.:+T-][0-9]+)*", "#", status)


def _series_keys(rows: Frame, key_columns: Sequence[Texts]) -> list[Key]:
    """Return the key of each series, which is what the key columns hold in its first row."""
    if not key_columns:
        return [()] * rows.series
    first_rows = rows.offsets[:-1]
    columns = []
    for texts in key_columns:
        # A last series without rows lies beyond the last run of equal texts, and gets None.
        run_values = np.array([*texts.values(), None], object)
        runs = texts.counts.cumsum().searchsorted(first_rows, "right")
        columns.append(run_values[runs])
    return list(zip(*columns, strict=True))


def _keys_by_text(texts: Mapping[Key, str]) -> dict[str, list[Key]]:
    """Group the keys by their status or note."""
    keys_by_text: dict[str, list[Key]] = {}
    for key, text in texts.items():
        is_exact = text in keys_by_text or len(keys_by_text) < _MAX_EXACT_TEXTS
        keys_by_text.setdefault(text if is_exact else status_without_numbers(text), []).append(key)
    return keys_by_text
