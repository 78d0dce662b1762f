from __future__ import annotations

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

from .executor import Cohort, Executor, PassResult
from .facts import PackableFacts

# With fewer tokens, a lane spends its time reading weights that the threads could have shared.
_LEAST_TOKENS = 64
# In a narrower model, the lanes would mostly wait for one another's Python.
_LEAST_WIDTH = 256
_UNEVEN = 1.15


class Lanes(Executor):
    """On the CPU, runs a large pass as one single-threaded part for each core, over shared weights.

    Threads that share each operation also wait for one another after it, and so for any other
    process that takes a core, such as a DataNode.
    """

    def __init__(self, executor: Executor, facts: PackableFacts) -> None:
        self._executor, self._facts = executor, facts
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[PassResult]]:
        return self._executor.run_pass(cohorts)

    def finish_pass(self, cohorts: Sequence[Cohort]) -> list[PassResult]:
        lanes = torch.get_num_threads()
        if (counts := self._deal(cohorts, lanes)) is None:
            return self._executor.finish_pass(cohorts)
        shares = [cohort.split(own) for cohort, own in zip(cohorts, counts, strict=True)]
        futures = [
            self._pool(lanes).submit(self._executor.finish_pass, [c for c in lane if c.inputs])
            for lane in zip(*shares, strict=True)
        ]
        # All of them, so that a retry after one's failure does not run beside the others.
        wait(futures)
        done = [iter(future.result()) for future in futures]
        return [
            PassResult.join([next(done[lane]) for lane, count in enumerate(own) if count])
            for own in counts
        ]

    def _deal(self, cohorts: Sequence[Cohort], lanes: int) -> list[list[int]] | None:
        """How many of each cohort's series go to each lane. None where lanes would not pay."""
        if lanes == 1 or self._facts.width < _LEAST_WIDTH:
            return None
        batches, patch = [cohort.inputs for cohort in cohorts], self._facts.patch_points
        tokens = np.concatenate([len(b.values) * -(-np.array(b.points) // patch) for b in batches])
        share = tokens.sum() / lanes
        lane = ((tokens.cumsum() - tokens / 2) // share).astype(int)
        loads = np.bincount(lane, tokens, lanes)
        if loads.min() < _LEAST_TOKENS or loads.max() > _UNEVEN * share:
            return None
        by_cohort = np.split(lane, np.cumsum([len(batch) for batch in batches])[:-1])
        return [np.bincount(own, minlength=lanes).tolist() for own in by_cohort]

    def _pool(self, lanes: int) -> ThreadPoolExecutor:
        if lanes not in self._threads:
            for unused in self._threads.values():
                unused.shutdown()
            self._threads = {lanes: ThreadPoolExecutor(lanes, initializer=_use_one_thread)}
        return self._threads[lanes]


def _use_one_thread() -> None:
    # Asking first settles this thread's own count, which torch would otherwise set on first use.
    torch.get_num_threads()
    torch.set_num_threads(1)
