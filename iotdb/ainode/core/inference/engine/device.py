from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ..tuning.settings import DeviceBudget
from .budget import Budget
from .model_queue import ModelQueue
from .pool import Pool, State, Surroundings
from .ports import StartPool
from .turns import Turns

IDLE_EVICTION_S = 600
# One that is leaving, and one that takes over.
_GENERATIONS = 2
# A process that has imported sktime.
_WORKER_BYTES = 256 * 1024**2


class Device:
    """The pools that share one processor, with its memory budget, its threads and its turns."""

    probes_its_pools = True
    remote = takes_overflow = False
    _usual_pools = 1

    def __init__(
        self,
        limits: DeviceBudget,
        around: Surroundings,
        free_bytes: Callable[[], int],
        slots: int = 1,
    ) -> None:
        self.id = limits.device.id
        self.pools: list[Pool] = []
        self.loaded: dict[tuple[str, str], ModelQueue] = {}
        """For each LOAD MODEL in force, by the model and the device that it named."""
        self.limits, self._around, self._slots = limits, around, slots
        self._budget, self._turns = Budget(limits, around.settings, free_bytes), Turns(slots)

    def pools_of(self, queue: ModelQueue) -> list[Pool]:
        return [p for p in self.pools if p.queue is queue and p.state is not State.STOPPED]

    def room_bytes(self) -> int:
        return self._budget.room_bytes(self.pools)

    def has_spare_room(self, queue: ModelQueue) -> bool:
        return self._budget.reservation(queue) <= self.room_bytes()

    def require_room(self, queue: ModelQueue) -> None:
        """Raises LoadRefused."""
        if not any(pool.staying for pool in self.pools_of(queue)):
            fixed = [pool for pool in self.pools if pool.staying and self._is_loaded(pool)]
            self._budget.require_room(queue, fixed, [p for p in self.pools if p not in fixed])

    def add(self, queue: ModelQueue) -> None:
        self._add_up_to(queue, self._usual_pools)

    def _add_up_to(self, queue: ModelQueue, count: int) -> None:
        """Pools that were started on first use make room."""
        for _ in range(count - sum(pool.staying for pool in self.pools_of(queue))):
            reserved = self._budget.reservation(queue)
            self._make_room(queue, reserved)
            self.pools.append(Pool(queue, self.id, reserved, self.probes_its_pools, self._around))
        self._share_memory()

    def retire(self, queue: ModelQueue, relieved: bool) -> None:
        """Its pools first answer what they have started, and the queue unless `relieved`."""
        for pool in self.pools_of(queue):
            if pool.state is State.WAITING:
                pool.stop()
            elif pool.staying:
                pool.owed = {p.ticket.id for p in pool.parts()} if relieved else set(queue.tickets)

    def tend(self, spare_cores: int, now_s: float) -> float:
        """Start, restart, evict and forget pools. Returns when something is next due."""
        due_s = min([pool.tend(now_s) for pool in self.pools], default=math.inf)
        if any(pool.state is State.STOPPED for pool in self.pools):
            self.pools = [pool for pool in self.pools if not pool.gone]
            self.loaded = {n: q for n, q in self.loaded.items() if self.id not in q.unusable}
            self._share_memory()
        blocked = False
        for pool in self.pools:
            if pool.just_loaded:
                self._count_what_it_holds(pool)
            if pool.state is State.WAITING and not (blocked := blocked or not self._fits(pool)):
                pool.start(self.threads(spare_cores) if len(self.pools) == 1 else 1)
                self._around.changed()
            elif pool.serving and pool.staying and not pool.queue.tickets:
                due_s = min(due_s, self._evict_if_idle(pool, now_s))
        return due_s

    def dispatch(self, spare_cores: int, now_s: float) -> float:
        wake_s = self._turns.dispatch(self.pools, self.threads(spare_cores), now_s)
        return min([wake_s, *[pool.next_due_s(now_s) for pool in self.pools]])

    def busy_cores(self) -> int:
        """What it takes from the CPU's pools."""
        if self.limits.device.is_gpu:
            return sum([pool.computing or pool.state is State.LOADING for pool in self.pools])
        return sum([pool.state is State.LOADING for pool in self.pools])

    def threads(self, spare_cores: int) -> int:
        return 1 if self.limits.device.is_gpu else max(1, spare_cores)

    def _make_room(self, queue: ModelQueue, needed_bytes: int) -> None:
        staying = [pool for pool in self.pools if pool.staying]
        evictable = [p for p in staying if p.queue is not queue and not self._is_loaded(p)]
        for pool in sorted(evictable, key=lambda p: (bool(p.queue.tickets), p.last_used_s)):
            if needed_bytes > self._budget.spare_bytes(staying):
                pool.owed = set(pool.queue.tickets)
                staying.remove(pool)

    def _count_what_it_holds(self, pool: Pool) -> None:
        pool.just_loaded = False
        if (kept_bytes := self._budget.kept_bytes(pool)) > pool.reserved_bytes:
            pool.reserved_bytes = kept_bytes
            self._make_room(pool.queue, 0)
            self._around.changed()
        self._share_memory()

    def _fits(self, pool: Pool) -> bool:
        running = [other for other in self.pools if other.state is not State.WAITING]
        own = sum(other.queue.name == pool.queue.name for other in running)
        room = not running or pool.reserved_bytes <= self._budget.spare_bytes(running)
        wanted = sum(other.staying for other in self.pools_of(pool.queue))
        return room and own < _GENERATIONS * max(1, wanted)

    def _evict_if_idle(self, pool: Pool, now_s: float) -> float:
        # A model's slots leave together, or the last would serve alone.
        pools = self.pools_of(pool.queue)
        if self._is_loaded(pool):
            pools = [each for each in pools if each.staying][self._usual_pools :]
        if not pools:
            return math.inf
        if now_s < (due_s := max([each.last_used_s for each in pools]) + IDLE_EVICTION_S):
            return due_s
        for each in pools:
            each.stop()
        return math.inf

    def _is_loaded(self, pool: Pool) -> bool:
        return pool.queue in self.loaded.values()

    def _share_memory(self) -> None:
        for pool in self.pools:
            pool.working_bytes = self._budget.working_bytes(pool, self.pools)
            pool.max_rows = self.limits.max_batch_size


class RemoteDevice(Device):
    """One on another machine, with that machine's cores."""

    remote = True

    def __init__(
        self,
        limits: DeviceBudget,
        around: Surroundings,
        start_pool: StartPool,
        free_bytes: Callable[[], int],
    ) -> None:
        home = limits.device.home
        assert home
        super().__init__(limits, replace(around, launch=start_pool, remote=True), free_bytes)
        self._cores, self.takes_overflow = home.cores, not home.is_the_nodes

    def busy_cores(self) -> int:
        return 0

    def threads(self, spare_cores: int) -> int:
        return super().threads(self._cores - super().busy_cores())


class Workers(Device):
    """The classic models' device: a single-threaded slot for each core, with no weights.

    Two workers start at first. More join behind a backlog, while there is memory for them.
    """

    probes_its_pools = False
    # Two, so that one slow fit does not block the rest.
    _usual_pools = 2

    def __init__(
        self, limits: DeviceBudget, around: Surroundings, free_bytes: Callable[[], int]
    ) -> None:
        cores = min(around.settings["threads"], limits.budget_bytes // _WORKER_BYTES)
        super().__init__(limits, around, free_bytes, max(cores, self._usual_pools))
        self._free_bytes = free_bytes

    def tend(self, spare_cores: int, now_s: float) -> float:
        return min(self._grow(now_s), super().tend(spare_cores, now_s))

    def busy_cores(self) -> int:
        return sum([pool.computing or pool.state is State.LOADING for pool in self.pools])

    def threads(self, spare_cores: int) -> int:
        return 1

    def _grow(self, now_s: float) -> float:
        """Doubles the workers if fits have waited too long for one. Returns when to look again."""
        count = len(self.pools)
        if not (0 < count < self._slots and all(p.serving and p.staying for p in self.pools)):
            return math.inf
        queue, idle = self.pools[0].queue, sum(not pool.computing for pool in self.pools)
        if queue.unusable or queue.work_ahead(high=False, bulk=True) <= idle:
            return math.inf
        if queue.is_overdue(now_s):
            fitting = count + self._free_bytes() // _WORKER_BYTES
            self._add_up_to(queue, min(2 * count, self._slots, fitting))
        return now_s + self._around.settings.deadline_s
