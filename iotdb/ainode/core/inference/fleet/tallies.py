"""What became of each series in one slice of `ainode-batching run`.

An INSERT tells its caller nothing, so the run gives each statement a name to ask for afterwards.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..api.errors import printable
from ..wire.frame import Frame, Texts
from .request.function import OK, Parameter

SLICE_PARAMETER = Parameter("run_slice")
"""Every function takes it: the run's name, a slash, and a text that no other statement has."""

# A tally is forgotten once it is read. These bound those of statements that failed.
_MOST_TALLIES, _IDLE_S = 256, 3600

Key = tuple[str | None, ...]


class Tally:
    def __init__(self, about: Mapping[str, Any]) -> None:
        self._about, self.touched_s = about, time.monotonic()
        self._statuses: dict[Key, str] = {}
        """By key, since a chunk may be answered twice."""
        self._anomalous: set[Key] = set()
        self._rows: list[int] = []
        self._doubtful: list[int] = []
        """Of each chunk, as two threads may add at once."""

    def add(
        self, rows: Frame, keys: Sequence[Texts], statuses: Mapping[int, str], head: Any
    ) -> None:
        starts = rows.offsets[:-1]
        columns = [
            np.array([*texts.values(), None], object)[
                texts.counts.cumsum().searchsorted(starts, "right")
            ]
            for texts in keys
        ]
        for number in np.flatnonzero(np.diff(rows.offsets)).tolist():
            self._statuses[tuple(column[number] for column in columns)] = statuses.get(number, OK)
        self._rows.append(int(rows.offsets[-1]))
        self._doubtful.append(head.get("doubtful", 0))
        self._anomalous.update(
            tuple(column[n] for column in columns) for n in head.get("anomalous", ())
        )
        self.touched_s = time.monotonic()

    def as_json(self) -> dict[str, Any]:
        """Statuses that differ only in their numbers are listed under the first of them."""
        firsts: dict[str, str] = {}
        series: dict[str, list[Key]] = {}
        for key, status in self._statuses.copy().items():
            series.setdefault(firsts.setdefault(kind_of(status), status), []).append(key)
        counts = {"rows": sum(self._rows), "doubtful": sum(self._doubtful)}
        return {**self._about, "series": series, "anomalous": [*self._anomalous], **counts}


_open: dict[str, Tally] = {}


def begin(run_slice: str, **about: Any) -> None:
    """Only a statement's first request does, so that a node that restarts has no partial tally."""
    for number, (name, tally) in enumerate(reversed(_open.copy().items()), 1):
        if number >= _MOST_TALLIES or time.monotonic() > tally.touched_s + _IDLE_S:
            del _open[name]
    _open[run_slice] = Tally(about)


def find(run_slice: str) -> Tally | None:
    return _open.get(run_slice)


def take(run_slice: str) -> Tally | None:
    return _open.pop(run_slice, None)


def run_of(run_slice: str) -> str:
    return printable(run_slice.rpartition("/")[0])


def kind_of(status: str) -> str:
    return re.sub(r"-?[0-9][0-9,.:+-]*", "0", status)
