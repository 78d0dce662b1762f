"""Batchers as users might write them, faults included."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.batching import ExactBatcher, PackedBatcher

BAD_ROWS = 3


class RaisesWhenSizing(ExactBatcher):
    @classmethod
    def footprint(cls, facts, request):
        if request.targets == BAD_ROWS:
            raise RuntimeError("sized badly")
        return super().footprint(facts, request)


class RaisesWhenStepping(ExactBatcher):
    def step(self, requests, max_work):
        if any(request.targets == BAD_ROWS for request in requests):
            raise RuntimeError("stepped badly")
        return super().step(requests, max_work)


class BrokenExecutor(PackedBatcher):
    """Wrong even when run alone: it forgets the final norm's gain."""

    def __init__(self, model):
        super().__init__(model)
        network = self.executor._executor._launcher._network
        network._blocks[-1]._next_norm.gain.fill_(1)


class LeaksBetweenRequests(ExactBatcher):
    def step(self, requests, max_work):
        mean = np.mean([request.series for request in requests], axis=0)
        return super().step([replace(request, series=mean) for request in requests], max_work)


class BreaksForGood(PackedBatcher):
    """As after a sticky CUDA error: once it has seen the file `break`, every step raises."""

    broken = False

    def step(self, requests, max_work):
        if (switch := Path("break")).exists():
            switch.unlink()
            self.broken = True
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return super().step(requests, max_work)


class HarmsTheCard(PackedBatcher):
    """Causes a real CUDA fault when the file `break` or `exhaust` exists."""

    def step(self, requests, max_work):
        import torch

        if (switch := Path("break")).exists():
            switch.unlink()
            two = torch.zeros(2, device=self.model.device)
            two[two.long() + 9].cpu()
        if len(requests) > 1 and Path("exhaust").exists():
            torch.empty(2**42, dtype=torch.uint8, device=self.model.device)
        return super().step(requests, max_work)
