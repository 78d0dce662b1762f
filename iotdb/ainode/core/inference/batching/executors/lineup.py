from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt

from ...api.batch import Ask
from ...api.ragged import Counts, starts_of
from .base import Cohort


class Lineup:
    """The one-column series of several cohorts in one line, for the decoders."""

    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        self._cohorts = cohorts
        batches = [cohort.inputs for cohort in cohorts]
        self._counts = [len(batch) for batch in batches]
        self.values = np.concatenate([batch.values[0] for batch in batches])
        self.points: Counts = np.concatenate([batch.points for batch in batches])
        self.horizons: Counts = np.concatenate([batch.horizons for batch in batches])
        self.memories = {
            members.start + index: memory
            for cohort, members in self
            for index, memory in enumerate(cohort.memories)
        }

    def __iter__(self) -> Iterator[tuple[Cohort, slice]]:
        """Each cohort, and where its series stand."""
        for cohort, end in zip(self._cohorts, accumulate(self._counts), strict=True):
            yield cohort, slice(end - len(cohort.inputs), end)

    def each(self, read: Callable[[Ask], Any]) -> npt.NDArray[Any]:
        """A property of the asks, for each series."""
        return np.repeat([read(cohort.inputs.ask) for cohort in self._cohorts], self._counts)

    def sums(self, values: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
        return np.add.reduceat(values, starts_of(self.points))
