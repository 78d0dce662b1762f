from __future__ import annotations

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, groupby, zip_longest
from typing import cast

import numpy as np

from ..api import Footprint, InferenceError, Job, Series
from ..api.batch import Batch
from .call import Answer, Call, Reply
from .intake import Screened


class Status(Enum):
    WAITING = auto()
    STARTED = auto()
    CLOSED = auto()


@dataclass(slots=True, eq=False)
class Part:
    """A range of one ticket's series, which the scheduler sees as one job."""

    ticket: Ticket
    start: int
    batch: Batch
    whole: Footprint
    """Before its first step."""
    footprint: Footprint
    id: int
    arrival_s: float
    job: Job | None = None
    """Set while the scheduler holds it."""
    pool: int | None = None
    """Set while a pool runs it or holds its state."""
    pool_deaths: int = 0
    live: bool = True
    """False once nobody wants its outcome."""


class Ticket:
    """One call, from its arrival to its one reply. Each of its series is settled once."""

    __slots__ = (
        "_bounds",
        "_envelope",
        "_failures",
        "_totals",
        "_values",
        "arrival_s",
        "bulk",
        "call",
        "compute_s",
        "device",
        "id",
        "parts",
        "reply",
        "screened",
        "series_steps_per_token",
        "status",
        "terms",
        "uncut",
        "uncut_work",
        "unsettled",
    )

    def __init__(
        self, ticket_id: int, call: Call, screened: Screened, reply: Reply, arrival_s: float
    ) -> None:
        self.id = ticket_id
        """Its series have this number and those that follow."""
        self.call, self.reply, self.arrival_s = call, reply, arrival_s
        self.bulk = len(call.points) > 1
        self.status = Status.WAITING
        self.device: str | None = None
        """Where it last ran."""
        self.compute_s = 0.0
        self.begin(screened)

    def begin(self, screened: Screened) -> None:
        """From nothing, as when it arrived."""
        self.screened, self.terms = screened, screened.terms
        self.parts: dict[int, Part] = {}
        self.uncut: deque[range] | tuple[()] = ()
        """A bulk call's runs of series that are in no part yet."""
        self.uncut_work = 0
        self._values: Series | None = None
        self._failures: dict[int, InferenceError] = {}
        fates = screened.fates
        self.unsettled = len(fates)
        if self.bulk:
            self._lay_out_runs()
        elif fates and not isinstance(fates[0], Footprint):
            self._settle_unrun(0)

    def refuse(self, errors: dict[int, InferenceError]) -> None:
        """Begin again without these series."""
        for index, error in errors.items():
            self.screened.fates[index] = error
        self.begin(self.screened)

    def envelope(self) -> Footprint:
        """At least as large as any one series that is to run."""
        return self._envelope if self.bulk else cast(Footprint, self.screened.fates[0])

    def work(self) -> int:
        """What has not been done yet."""
        return self.uncut_work + sum(part.footprint.total_work for part in self.parts.values())

    def part(self, start: int, stop: int, arrival_s: float) -> Part:
        batch, footprints = self.screened.batch, cast(list[Footprint], self.screened.fates)
        if self.bulk:
            batch = batch.cut(start, stop, self._bounds)
        footprint = footprints[start] if stop - start == 1 else _sum(footprints[start:stop])
        part = Part(self, start, batch, footprint, footprint, self.id + start, arrival_s)
        self.parts[part.id] = part
        return part

    def cut(self, work: int, rows: int, held_bytes: int, now_s: float) -> Part:
        """The next series that fit these amounts, and at least one."""
        assert self.uncut
        run = self.uncut.popleft()
        stops = (
            bisect_right(totals, totals[run.start] + most) - 1
            for totals, most in zip(self._totals, (work, rows, held_bytes), strict=True)
        )
        stop = max(run.start + 1, min(run.stop, *stops))
        if stop < run.stop:
            self.uncut.appendleft(range(stop, run.stop))
        part = self.part(run.start, stop, now_s)
        self.uncut_work -= part.whole.total_work
        return part

    def answered(self, part: Part, values: Series) -> None:
        if not self.bulk:
            self._values, self.unsettled = values, 0
        elif values.shape == (expected := (part.batch.params.outputs, sum(part.batch.horizons))):
            self._columns(part.start, part.start + len(part.batch))[:] = values
            self.unsettled -= len(part.batch)
        else:
            model = self.call.model_id
            self.failed(
                part, InferenceError(f"{model} gave {values.shape} values, not {expected}.")
            )

    def failed(self, part: Part, error: InferenceError) -> None:
        self._failures.update(dict.fromkeys(range(part.start, part.start + len(part.batch)), error))
        self.unsettled -= len(part.batch)

    def answer(self) -> Answer:
        """Once every series is settled."""
        for index, constants in self.screened.constants.items():
            if index not in self._failures:
                known = ~np.isnan(constants)
                self._columns(index, index + 1)[known] = constants[known, None]
        return Answer(self._table(), self._failures)

    def _lay_out_runs(self) -> None:
        fates = self.screened.fates
        self._bounds, self.uncut = self.screened.batch.bounds(), deque()
        sized, stop = cast(list[Footprint], fates.copy()), 0
        for kind, run in groupby(map(type, fates)):
            start, stop = stop, stop + len(list(run))
            if issubclass(kind, Footprint):
                self.uncut.append(range(start, stop))
                continue
            for index in range(start, stop):
                sized[index] = _NOTHING
                self._settle_unrun(index)
        self._totals = [
            list(accumulate([each.passes[0] for each in sized], initial=0)),
            list(accumulate([each.rows for each in sized], initial=0)),
            list(accumulate([each.held_bytes for each in sized], initial=0)),
        ]
        passes = [each.passes for each in sized]
        self.uncut_work, largest = sum(map(sum, passes)), max(map(max, passes))
        self.series_steps_per_token = sum(map(len, passes)) / max(1, self.uncut_work)
        self._envelope = Footprint(None, 1, (largest,), None, max([e.held_bytes for e in sized]))

    def _settle_unrun(self, index: int) -> None:
        self.unsettled -= 1
        if isinstance(fate := self.screened.fates[index], InferenceError):
            self._failures[index] = fate

    def _table(self) -> Series:
        if self._values is None:
            self._values = np.full((self.terms.params.outputs, sum(self.call.horizons)), np.nan)
        return self._values

    def _columns(self, start: int, stop: int) -> Series:
        if not self.bulk:
            return self._table()
        return self._table()[:, self._bounds[1][start] : self._bounds[1][stop]]


_NOTHING = Footprint(None, 0, (0,))


def _sum(footprints: list[Footprint]) -> Footprint:
    return Footprint(
        footprints[0].key,
        sum([each.rows for each in footprints]),
        tuple(map(sum, zip_longest(*[each.passes for each in footprints], fillvalue=0))),
        held_bytes=sum([each.held_bytes for each in footprints]),
        slices=footprints[0].slices,
    )
