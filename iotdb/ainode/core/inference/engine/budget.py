"""How a device's memory is divided among pools, and what that lets a pool take in one step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from ..api import Capacity, InvalidRequest
from ..api.errors import LoadRefused
from ..api.plan import Footprint
from ..api.units import size_text
from ..tuning import keys
from ..tuning.settings import Settings
from .pool import Pool, State
from .service import Service

_log = logging.getLogger(__name__)

_LEAST_WORKING_BYTES = 128 * 1024**2


class Budget:
    def __init__(
        self, settings: Settings, pools: Sequence[Pool], free_bytes: Callable[[str], int]
    ) -> None:
        self._settings, self._pools, self._free_bytes = settings, pools, free_bytes

    def reservation(self, service: Service) -> int:
        return int(self._weight_bytes(service) * self._settings[keys.EXTRA_MEMORY])

    def on(self, device: str) -> list[Pool]:
        """The classic models have no weights, and stay out of every sum."""
        return [pool for pool in self._pools if pool.device == device and not pool.service.shared]

    def spare_bytes(self, device: str, pools: Sequence[Pool]) -> int:
        budget = self._settings.devices[device].budget_bytes
        return budget - sum(pool.reserved_bytes for pool in pools)

    def require_room(self, service: Service, device: str, fixed: Sequence[Pool]) -> None:
        """Raises LoadRefused unless the model may join the pools that cannot be evicted."""
        needed, limits = self.reservation(service), self._settings.devices[device]
        spare = self.spare_bytes(device, fixed)
        if needed <= spare:
            return
        total = limits.device.total_bytes
        ratio = -(-(needed + limits.budget_bytes - spare) * 100 // total) / 100
        numbers = (
            f"Model {service.name} needs {size_text(needed)} on device {device}, whose budget is "
            f"{size_text(limits.budget_bytes)} "
            f"({keys.RATIO}={limits.ratio:g} of {size_text(total)})"
        )
        if fixed:
            names = ", ".join(pool.service.name for pool in fixed)
            raise LoadRefused(
                f"{numbers}, of which {size_text(max(0, spare))} is left beside {names}. Unload a "
                f"model{f', or set {keys.RATIO}={ratio:g}' if ratio <= 1 else ''}."
            )
        # Stock AINode ships a ratio of 0.2 and never enforced it, so one model may pass it.
        evictable = sum(pool.memory_bytes for pool in self.on(device))
        if needed > (free := self._free_bytes(device) + evictable):
            advice = f"set {keys.RATIO}={min(ratio, 1):g}"
            raise LoadRefused(
                f"{numbers}, and only {size_text(free)} is free. Add memory and {advice}."
            )
        _log.warning("%s. It loads as the only model; it needs %s=%g", numbers, keys.RATIO, ratio)

    def fits_now(self, pool: Pool) -> bool:
        running = [other for other in self.on(pool.device) if other.state is not State.WAITING]
        return not running or pool.reserved_bytes <= self.spare_bytes(pool.device, running)

    def working_bytes(self, pool: Pool) -> int:
        """Its own margin over the weights, and an equal share of what nobody has reserved."""
        neighbours = self.on(pool.device) or [pool]
        share = max(0, self.spare_bytes(pool.device, neighbours)) // len(neighbours)
        margin = pool.reserved_bytes - self._weight_bytes(pool.service)
        return max(margin + share, _LEAST_WORKING_BYTES)

    def capacity(self, pool: Pool) -> Capacity:
        assert pool.cost
        settings, half = self._settings, self.working_bytes(pool) // 2
        if points := settings[keys.MAX_BATCH_POINTS]:
            work = points // pool.service.facts.patch_points
        else:
            in_time = pool.cost.work_within(min(settings.deadline_s, settings.timeout_s / 2))
            work = min(half // pool.token_bytes, in_time, pool.cost.paying_work)
        return Capacity(
            pool=pool.id,
            max_rows=settings.devices[pool.device].max_batch_size,
            max_work=max(1, int(min(work, pool.work_ceiling))),
            free_bytes=half - sum(ticket.footprint.held_bytes for ticket in pool.held.values()),
            step_overhead_s=pool.cost.overhead_s,
        )

    def require_runnable(self, footprint: Footprint, pools: Sequence[Pool]) -> None:
        """Raises InvalidRequest if the request is too large for each of these pools, even alone."""
        problems = [self._too_large(footprint, pool) for pool in pools if pool.cost]
        if problems and all(problems):
            raise InvalidRequest(f"Request too large: {problems[0]} Send fewer rows or columns.")

    def _too_large(self, footprint: Footprint, pool: Pool) -> str | None:
        assert pool.cost
        largest, limit_s = max(footprint.passes), self._settings.timeout_s / 2
        if not pool.calibrated or largest <= pool.least_work:
            return None
        if (step_s := pool.cost.seconds(largest / footprint.slices)) > limit_s:
            return (
                f"one step would take about {step_s:.1f} s, and the limit is {limit_s:g} s, half "
                f"of {keys.TIMEOUT}."
            )
        needed, working = (
            largest * pool.token_bytes + footprint.held_bytes,
            self.working_bytes(pool),
        )
        if needed > working:
            return (
                f"it needs about {size_text(needed)}, and {keys.RATIO} leaves this model "
                f"{size_text(working)}."
            )
        return None

    def _weight_bytes(self, service: Service) -> int:
        return self._settings[keys.MEMORY_MAP].get(service.name, service.spec.weight_bytes)
