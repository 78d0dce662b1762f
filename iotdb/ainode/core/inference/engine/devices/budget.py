"""Divides a device's memory budget among its pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...api.errors import LoadRefused
from ...api.units import size_text
from ...store.spec import ModelSpec
from ...tuning import keys
from ...tuning.settings import DeviceBudget, Settings
from ..pools.pool import Pool, State

# A pool gets this much for its steps, even if that exceeds the budget.
_MIN_WORKING_BYTES = 128 * 1024**2
# Each process on a GPU pays this before its first tensor.
_CUDA_CONTEXT_BYTES = 512 * 1024**2
# While a pool loads, it tries out accelerations. It then holds the plain executor, the best so far
# and a candidate. These two allow for their weights, graphs and passes.
_TRIAL_COPIES = 5
_TRIAL_BYTES = 2 * 1024**3


def ratio_for(needed_bytes: int, limits: DeviceBudget) -> float:
    """Return the memory ratio whose budget holds this much, rounded up to two decimals."""
    return math.ceil(100 * needed_bytes / limits.device.total_bytes) / 100


class MemoryBudget:
    """Computes how much of one device's memory each pool may use.

    A pool reserves the size of its weights times the extra memory ratio. What no pool has reserved
    is shared equally, as working memory for steps.
    """

    def __init__(
        self, limits: DeviceBudget, settings: Settings, free_bytes: Callable[[], int]
    ) -> None:
        self._limits = limits
        self._settings = settings
        self._free_bytes = free_bytes
        self._context_bytes = _CUDA_CONTEXT_BYTES if limits.device.is_gpu else 0

    def reservation(self, spec: ModelSpec) -> int:
        """Return the bytes that a pool of this model reserves before it has loaded."""
        return int(self._weight_bytes(spec) * self._settings[keys.EXTRA_MEMORY])

    def kept_bytes(self, pool: Pool) -> int:
        """Return the pool's memory that steps cannot use: its weights and, on a GPU, its graphs."""
        weight_bytes = self._weight_bytes(pool.spec)
        return max(weight_bytes, pool.loaded_bytes) if self._limits.device.is_gpu else weight_bytes

    def reserved_bytes(self, pool: Pool) -> int:
        """Return the pool's reservation, which grows if the loaded model turns out larger."""
        return max(self.reservation(pool.spec), self.kept_bytes(pool))

    def spare_bytes(self, pools: Sequence[Pool]) -> int:
        """Return the budget that these pools leave unreserved. It may be negative."""
        return self._limits.budget_bytes - sum([self.reserved_bytes(pool) for pool in pools])

    def room_bytes(self, pools: Sequence[Pool]) -> int:
        """Return the room for another pool, within both the budget and the free memory."""
        return min(self.spare_bytes(pools), self._free_bytes() - self._context_bytes)

    def working_bytes(self, pool: Pool, pools: Sequence[Pool]) -> int:
        """Return the memory for the pool's steps.

        That is what its weights and graphs leave of its reservation, plus an equal share of the
        unclaimed bytes.
        """
        margin_bytes = self.reserved_bytes(pool) - self.kept_bytes(pool)
        shared_bytes = max(0, self.unclaimed_bytes(pools)) // len(pools)
        return max(margin_bytes + shared_bytes, _MIN_WORKING_BYTES)

    def unclaimed_bytes(self, pools: Sequence[Pool]) -> int:
        """Return the spare bytes that are not lent to a pool for its load."""
        lent = [max(0, pool.process.loading_bytes - self.reserved_bytes(pool)) for pool in pools]
        return self.spare_bytes(pools) - sum(lent)

    def limit_bytes(self, pool: Pool, pools: Sequence[Pool]) -> int:
        """Return all that the pool may hold, or 0 for no limit. Only a GPU can enforce one."""
        limit = self.kept_bytes(pool) + self.working_bytes(pool, pools)
        return limit if self._limits.device.is_gpu else 0

    def loading_bytes(self, pool: Pool, pools: Sequence[Pool]) -> int:
        """Return the pool's limit while it loads.

        That is no more than its trials can use, so that other pools may load meanwhile.
        """
        wanted = _TRIAL_COPIES * self._weight_bytes(pool.spec) + _TRIAL_BYTES
        return min(self.limit_bytes(pool, pools), wanted)

    def require_room(self, spec: ModelSpec, pools: Sequence[Pool]) -> str | None:
        """Raise LoadRefused unless the model fits beside the pools that cannot be evicted.

        Return a warning if it fits only by exceeding the budget.
        """
        limits = self._limits
        pinned = [pool for pool in pools if pool.pinned and pool.state is State.ACTIVE]
        needed_bytes = self.reservation(spec)
        spare_bytes = self.spare_bytes(pinned)
        exceeds_budget = needed_bytes > spare_bytes
        if not exceeds_budget and not limits.device.is_gpu:
            return None

        pinned_bytes = limits.budget_bytes - spare_bytes
        ratio = ratio_for(needed_bytes + pinned_bytes, limits)
        summary = (
            f"Model {spec.model_id} needs {size_text(needed_bytes)} on device {limits.device.id}, "
            f"whose budget is {size_text(limits.budget_bytes)} "
            f"({keys.RATIO}={limits.ratio:g} of {size_text(limits.device.total_bytes)})"
        )
        if exceeds_budget and pinned:
            names = ", ".join(pool.spec.model_id for pool in pinned)
            advice = f", or set {keys.RATIO}={ratio:g}" if ratio <= 1 else ""
            raise LoadRefused(
                f"{summary}, of which {size_text(max(0, spare_bytes))} is left beside {names}. "
                f"Unload a model{advice}."
            )
        free_bytes = self._free_after_evicting([pool for pool in pools if pool not in pinned])
        if needed_bytes > free_bytes:
            advice = f" and set {keys.RATIO}={min(ratio, 1):g}" if exceeds_budget else ""
            raise LoadRefused(
                f"{summary}, and only {size_text(free_bytes)} is free. Add memory{advice}."
            )
        if exceeds_budget:
            # Stock AINode ships a ratio of 0.2 and never enforced it, so one model may exceed it.
            return f"{summary}. It loads as the only model; it needs {keys.RATIO}={ratio:g}"
        return None

    def _free_after_evicting(self, pools: Sequence[Pool]) -> int:
        """Return the memory that a new pool would find free once these pools had ended."""
        held_bytes = sum(pool.process.memory_bytes + self._context_bytes for pool in pools)
        return max(0, self._free_bytes() + held_bytes - self._context_bytes)

    def _weight_bytes(self, spec: ModelSpec) -> int:
        return self._settings[keys.MEMORY_MAP].get(spec.model_id, spec.weight_bytes)
