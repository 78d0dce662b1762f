from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from ..api import Series
from ..api.batch import Batch

_Result = TypeVar("_Result")


class CaptureFailed(Exception):
    """A graph was not recorded. torch's stream and allocator may still be recording, for good."""


@dataclass(frozen=True)
class Cohort:
    """Series with equal parameters that have had the same number of passes."""

    inputs: Batch
    """What the next pass reads. The horizons are what is still to be predicted."""
    passes_done: int = 0
    states: Sequence[Any] = ()
    """What the executor keeps between passes: nothing, or one entry for each series."""

    @property
    def key(self) -> Hashable:
        return self.inputs.params.key, self.passes_done

    @classmethod
    def join(cls, cohorts: Sequence[Cohort]) -> Cohort:
        """Cohorts of one key."""
        states = [state for cohort in cohorts for state in cohort.states]
        return cls(Batch.join([each.inputs for each in cohorts]), cohorts[0].passes_done, states)

    def split(self, counts: Sequence[int]) -> list[Cohort]:
        bounds = pairwise(accumulate(counts, initial=0))
        return [
            Cohort(inputs, self.passes_done, self.states[start:stop])
            for inputs, (start, stop) in zip(self.inputs.split(counts), bounds, strict=True)
        ]


@dataclass(frozen=True)
class PassResult:
    """What one pass did for one cohort."""

    predicted: Series
    """[outputs, sum(produced)]"""
    produced: list[int]
    rest: Cohort | None
    """The series that have not reached their horizon, in order."""

    @classmethod
    def join(cls, parts: Sequence[PassResult]) -> PassResult:
        rests = [part.rest for part in parts if part.rest]
        return cls(
            np.concatenate([part.predicted for part in parts], axis=1),
            [count for part in parts for count in part.produced],
            Cohort.join(rests) if rests else None,
        )

    def share_out(self, cohorts: Sequence[Cohort]) -> Iterator[PassResult]:
        """What the pass did for each of the cohorts that were joined for it."""
        bounds = np.cumsum([0, *(len(cohort.inputs) for cohort in cohorts)])
        columns = np.cumsum([0, *self.produced])[bounds].tolist()
        rests: Sequence[Cohort | None] = [None] * len(cohorts)
        if self.rest:
            horizons = [horizon for cohort in cohorts for horizon in cohort.inputs.horizons]
            going = np.add.reduceat(np.less(self.produced, horizons), bounds[:-1], dtype=int)
            rests = [each if each.inputs else None for each in self.rest.split(going.tolist())]
        for series, points, rest in zip(
            pairwise(bounds.tolist()), pairwise(columns), rests, strict=True
        ):
            yield PassResult(self.predicted[:, slice(*points)], self.produced[slice(*series)], rest)


class Executor(ABC):
    """Cohorts are never changed, so a pass that fails leaves every series as it was."""

    @abstractmethod
    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[PassResult]]:
        """One forward pass. Wherever it may be paused, it yields the share that is done."""

    def finish_pass(self, cohorts: Sequence[Cohort]) -> list[PassResult]:
        return finish(self.run_pass(cohorts))


def finish(running: Generator[float, None, _Result]) -> _Result:
    while True:
        try:
            next(running)
        except StopIteration as finished:
            return finished.value
