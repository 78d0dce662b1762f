"""The makers' own pipeline at its best: in memory and sorted by length, with no times to handle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from iotdb.ainode.core.inference.families.benchmark import benchmark_of
from iotdb.ainode.core.inference.worker.worker import torch_device

from ..._errors import CommandError
from .meters import metered
from .samples import Figures
from .workloads import Order

_BATCH_SIZES = {"cpu": (16, 32, 64), "gpu": (256, 512, 1024)}
_WARM_UP_SERIES = 32
# Enough for ten of the largest batches. A GPU's whole fleet would take it minutes.
_MOST_SERIES = 10_240


class Makers:
    def __init__(self, model: str, weights: Path, device: str, gpu_uuid: str | None) -> None:
        described = benchmark_of(model)
        assert described.open_library
        self.name, self._gpu_uuid = described.library, gpu_uuid
        try:
            self._predict = described.open_library(weights, torch_device(device))
        except ImportError:
            raise CommandError(f"--makers needs the standalone extra, for {self.name}.") from None
        self._sizes = _BATCH_SIZES["cpu" if device == "cpu" else "gpu"]
        self._warm = False

    def measure(self, fleet: Sequence[Order]) -> dict[str, Figures]:
        """By label, for each batch size."""
        if not self._warm:
            self._time(fleet[:_WARM_UP_SERIES], self._sizes[0])
            self._warm = True
        return {f"batches of {n}": self._time(fleet[:_MOST_SERIES], n) for n in self._sizes}

    def _time(self, fleet: Sequence[Order], batch_size: int) -> Figures:
        inputs = defaultdict(list)
        for order in sorted(fleet, key=lambda order: order.points):
            inputs[order.horizon].append(order.series.astype("f4"))
        with metered(None, self._gpu_uuid) as found:
            done = sum(
                len(self._predict(own, horizon, batch_size)) for horizon, own in inputs.items()
            )
        return found | {"per_second": done / found["seconds"]}
