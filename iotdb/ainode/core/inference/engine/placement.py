from __future__ import annotations

from ..api import InferenceError
from ..api.errors import LoadRefused
from ..tuning.settings import Settings
from .budget import Budget
from .pool import Pool, State
from .service import Service

IDLE_EVICTION_S = 600
_LEAST_WORKERS, _MOST_WORKERS = 2, 4


class Placement:
    """Decides which pools should exist. The supervisor starts and stops their processes."""

    def __init__(self, settings: Settings, pools: list[Pool], budget: Budget) -> None:
        self._settings, self._pools, self._budget = settings, pools, budget

    def load(self, service: Service, model_id: str, devices: list[str]) -> None:
        """On all of the devices or none. Raises LoadRefused."""
        missing = [] if service.shared else [d for d in devices if not self._staying(service, d)]
        for device in missing:
            self._budget.require_room(service, device, self._fixed(device))
        service.loaded |= {(model_id, device) for device in devices}
        for device in missing:
            self._add(service, device)
        if service.shared and not self._staying(service, "cpu"):
            self._add_workers(service)

    def unload(self, service: Service, model_id: str, devices: list[str]) -> None:
        service.loaded -= {(model_id, device) for device in devices}
        if not (service.shared and service.loaded):
            for pool in list(service.pools):
                if service.shared or pool.device in devices:
                    self.retire(pool)

    def start_on_demand(self, service: Service) -> None:
        """On the GPU with the most free budget, else the CPU. Raises InferenceError."""
        if service.shared:
            self._add_workers(service)
            return
        gpus = [device for device in self._settings.devices if device != "cpu"]
        gpus.sort(key=lambda device: -self._budget.spare_bytes(device, self._budget.on(device)))
        for device in [*gpus, "cpu"]:
            try:
                self._budget.require_room(service, device, self._fixed(device))
            except LoadRefused as refusal:
                if device == "cpu":
                    raise InferenceError(str(refusal)) from None
            else:
                self._add(service, device)
                return

    def retire(self, pool: Pool) -> None:
        """It first answers what it has started, and the queue too if no other pool will."""
        if pool.staying:
            relieved = any(other.staying and other is not pool for other in pool.service.pools)
            pool.owed = set(pool.held if relieved else pool.service.tickets)

    def evict_idle(self, now_s: float) -> float | None:
        """Returns when the next pool started on first use will have been idle for too long."""
        due = []
        for pool in self._pools:
            if pool.staying and pool.state is State.IDLE and not self._is_loaded(pool):
                if now_s < (due_s := pool.last_used_s + IDLE_EVICTION_S):
                    due.append(due_s)
                elif not pool.service.tickets:
                    self.retire(pool)
        return min(due, default=None)

    def _add(self, service: Service, device: str) -> None:
        pool = Pool(service, device, self._budget.reservation(service))
        staying = [other for other in self._budget.on(device) if other.staying]
        evictable = [other for other in staying if not self._is_loaded(other)]
        evictable.sort(key=lambda other: (bool(other.service.tickets), other.last_used_s))
        for other in evictable:
            if pool.reserved_bytes > self._budget.spare_bytes(device, staying):
                self.retire(other)
                staying.remove(other)
        self._register(pool)

    def _add_workers(self, service: Service) -> None:
        # At least two, so that one slow fit does not block the rest.
        for _ in range(min(max(self._settings["threads"] // 2, _LEAST_WORKERS), _MOST_WORKERS)):
            self._register(Pool(service, "cpu", 0))

    def _register(self, pool: Pool) -> None:
        self._pools.append(pool)
        pool.service.pools.append(pool)

    def _staying(self, service: Service, device: str) -> bool:
        return any(pool.staying and pool.device == device for pool in service.pools)

    def _fixed(self, device: str) -> list[Pool]:
        return [pool for pool in self._budget.on(device) if pool.staying and self._is_loaded(pool)]

    def _is_loaded(self, pool: Pool) -> bool:
        service = pool.service
        return any(service.shared or device == pool.device for _, device in service.loaded)
