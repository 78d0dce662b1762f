from __future__ import annotations

from collections.abc import Generator, Sequence

import numpy as np

from ..api.ragged import starts_of
from .executor import Cohort, Executor, PassResult


class OverflowGuard(Executor):
    """A value past float16's range leaves NaN in its own series' answer, and in no other.

    Those series have their pass again on the plain path. Both paths keep the same caches.
    """

    def __init__(self, narrow: Executor, plain: Executor) -> None:
        self._narrow, self._plain = narrow, plain

    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[PassResult]]:
        return list(
            map(self._redo_overflowed, cohorts, (yield from self._narrow.run_pass(cohorts)))
        )

    def finish_pass(self, cohorts: Sequence[Cohort]) -> list[PassResult]:
        return list(map(self._redo_overflowed, cohorts, self._narrow.finish_pass(cohorts)))

    def _redo_overflowed(self, cohort: Cohort, result: PassResult) -> PassResult:
        finite = np.isfinite(result.predicted)
        if finite.all():
            return result
        healthy = np.logical_and.reduceat(finite.all(axis=0), starts_of(np.array(result.produced)))
        firsts = np.flatnonzero(np.diff(healthy, prepend=not healthy[0]))
        runs = cohort.split(np.diff(firsts, append=len(healthy)).tolist())
        parts, spoiled = list(result.share_out(runs)), slice(int(healthy[0]), None, 2)
        parts[spoiled] = self._plain.finish_pass(runs[spoiled])
        return PassResult.join(parts)
