from __future__ import annotations

from collections.abc import Generator, Sequence

import numpy as np

from ..api.ragged import starts_of
from .executor import Cohort, Executor, Passed


class OverflowGuard(Executor):
    """A value past float16's range leaves NaN in its own series' answer, and in no other.

    Those series have their pass again on the plain path. Both paths keep the same caches.
    """

    def __init__(self, narrow: Executor, plain: Executor) -> None:
        self._narrow, self._plain = narrow, plain

    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[Passed]]:
        return list(map(self._mended, cohorts, (yield from self._narrow.run_pass(cohorts))))

    def finish_pass(self, cohorts: Sequence[Cohort]) -> list[Passed]:
        return list(map(self._mended, cohorts, self._narrow.finish_pass(cohorts)))

    def _mended(self, cohort: Cohort, passed: Passed) -> Passed:
        finite = np.isfinite(passed.predicted)
        if finite.all():
            return passed
        sound = np.logical_and.reduceat(finite.all(axis=0), starts_of(np.array(passed.produced)))
        firsts = np.flatnonzero(np.diff(sound, prepend=not sound[0]))
        runs = cohort.split(np.diff(firsts, append=len(sound)).tolist())
        parts, spoiled = list(passed.share_out(runs)), slice(int(sound[0]), None, 2)
        parts[spoiled] = self._plain.finish_pass(runs[spoiled])
        return Passed.join(parts)
