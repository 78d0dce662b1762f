"""Small passes as CUDA graphs, since launching their kernels takes longer than running them."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from .executor import finish
from .launch import Array, EagerLauncher, Network, Packing, Work


class GraphLauncher(EagerLauncher):
    """A call is filled up with zeros to the first of the network's dummy inputs that holds it.

    A larger call runs as it is: the device is then busy for longer than the launches take.
    """

    @torch.inference_mode()
    def __init__(self, network: Network, device: torch.device) -> None:
        super().__init__(network, device)
        # One graph runs at a time and is read at once, so all can work in the largest's memory.
        pool, largest_first = torch.cuda.graph_pool_handle(), list(network.dummy_inputs())[::-1]
        self._graphs = [_Graph(network, dummy, device, pool) for dummy in largest_first][::-1]

    def run(
        self, work: Work, begun: float = 0.0, share: float = 1.0
    ) -> Generator[float, None, list[Array]]:
        for graph in self._graphs:
            if graph.holds(work):
                graph.replay(work)
                return self._download(graph.outputs, work)
        return (yield from super().run(work, begun, share))


class _Graph:
    def __init__(self, network: Network, dummy: Work, device: torch.device, pool: Any) -> None:
        self._variant, self._packing = dummy.variant, Packing(dummy.arrays, device)
        self._buffer = torch.zeros(self._packing.size, dtype=torch.int64, device=device)
        inputs = self._packing.unpack(self._buffer)
        # Kernels are compiled and chosen on first use, which cannot be recorded.
        finish(network.forward(inputs, dummy))
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool=pool):
            self.outputs = finish(network.forward(inputs, dummy))

    def holds(self, work: Work) -> bool:
        return work.variant == self._variant and self._packing.holds(work.arrays)

    def replay(self, work: Work) -> None:
        self._buffer.copy_(self._packing.pack(work.arrays), non_blocking=True)
        self._graph.replay()
