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
        self._take(leader, *self._grown_by(leader))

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
        if self._key is None or footprint.key != self._key:
            return False
        work, shape = self._grown_by(job)
        if work - self._useful - footprint.work > self._padding_limit * work:
            return False
        needs_bytes = footprint.held_bytes if job.pool is None else 0
        if (
            self.rows + footprint.rows > capacity.max_rows
            or work > capacity.max_work
            or (needs_bytes and self._new_bytes + needs_bytes > capacity.free_bytes)
        ):
            self._turned_away = True
            return False
        self._take(job, work, shape)
        return True

    def _grown_by(self, job: Job) -> tuple[int, tuple[int, int]]:
        """The batch's work, padding included, and its shape, with this job in it."""
        footprint = job.footprint
        if footprint.padded_shape is None:
            return self._work + footprint.work, self._shape
        inputs, outputs = footprint.padded_shape
        shape = max(inputs, self._shape[0]), max(outputs, self._shape[1])
        return (self.rows + footprint.rows) * sum(shape), shape

    def _take(self, job: Job, work: int, shape: tuple[int, int]) -> None:
        self.jobs.append(job)
        self.rows += job.footprint.rows
        self._useful += job.footprint.work
        self._work, self._shape = work, shape
        if job.pool is None:
            self._new_bytes += job.footprint.held_bytes
