from __future__ import annotations

from ..api import Capacity, Job


class Draft:
    """A batch under construction, which never passes the pool's limits.

    The leader is taken whatever its size, so a request above the budget runs alone rather than
    blocking the queue.
    """

    def __init__(self, leader: Job, capacity: Capacity, padding_limit: float) -> None:
        self.jobs: list[Job] = []
        self.rows = 0
        self._capacity = capacity
        self._padding_limit = padding_limit
        self._key = leader.footprint.key
        self._useful = self._work = self._new_bytes = 0
        self._shape = (0, 0)
        self._turned_away = False
        Draft.offer(self, leader)

    @property
    def full(self) -> bool:
        """Whether waiting could not make this batch larger."""
        return (
            self._key is None
            or self._turned_away
            or self.rows >= self._capacity.max_rows
            or self._work >= self._capacity.max_work
        )

    def offer(self, job: Job) -> bool:
        """Add the job if it may share this batch and there is room."""
        footprint, capacity = job.footprint, self._capacity
        rows, useful = self.rows + footprint.rows, self._useful + footprint.passes[0]
        work, shape = self._work + footprint.passes[0], self._shape
        if padded := footprint.padded_shape:
            shape = max(padded[0], shape[0]), max(padded[1], shape[1])
            work = rows * sum(shape)
        needs_bytes = footprint.held_bytes if job.pool is None else 0
        if self.jobs:
            if self._key is None or footprint.key != self._key:
                return False
            if work - useful > self._padding_limit * work:
                return False
            no_memory = needs_bytes and self._new_bytes + needs_bytes > capacity.free_bytes
            if rows > capacity.max_rows or work > capacity.max_work or no_memory:
                self._turned_away = True
                return False
        self.jobs.append(job)
        self.rows, self._useful, self._work, self._shape = rows, useful, work, shape
        self._new_bytes += needs_bytes
        return True
