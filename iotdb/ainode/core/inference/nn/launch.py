"""How a pass's arrays reach the device, and its results the host."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..api.errors import describe
from .executor import CaptureFailed, finish

Array: TypeAlias = npt.NDArray[Any]
Inputs: TypeAlias = Mapping[str, Tensor]
Forward: TypeAlias = Generator[float, None, Sequence[Tensor]]


@dataclass(frozen=True)
class Work:
    """One call of a network."""

    arrays: Mapping[str, Array]
    """Flat, and int64 or float64. Zeros added at their ends change no result."""
    results: int = 0
    """The rows that are wanted of each output."""
    variant: Hashable = None
    """Whatever else decides which operations run."""
    slots: Mapping[int, Tensor] = field(default_factory=dict)
    """The caches whose addresses are among the arrays."""


Network: TypeAlias = Callable[[Inputs, Work], Forward]
"""Yields the share that is done, wherever it may be paused.

It must act on the inputs' shapes and the variant alone, so that it can be recorded.
"""


def zeros(whole: Mapping[str, int], **real: int) -> dict[str, Array]:
    """Arrays of these lengths."""
    arrays: dict[str, Array] = {name: np.zeros(size, np.int64) for name, size in whole.items()}
    return arrays | {name: np.zeros(size) for name, size in real.items()}


class Packing:
    """All of a call's arrays in one buffer, which is one copy to the device."""

    def __init__(self, room: Mapping[str, Array], device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        self._places: dict[str, tuple[int, int, bool]] = {}
        """Each array's start, its length, and whether it holds floats."""
        self.size = 0
        for name, array in room.items():
            self._places[name] = self.size, len(array), array.dtype == np.float64
            # Triton compiles a kernel anew for a pointer that is not a multiple of 16.
            self.size += len(array) + len(array) % 2

    def holds(self, arrays: Mapping[str, Array]) -> bool:
        return all(len(array) <= self._places[name][1] for name, array in arrays.items())

    def pack(self, arrays: Mapping[str, Array]) -> Tensor:
        # torch keeps pinned buffers, and hands one out again only when its copy has ended.
        buffer = torch.empty(self.size, dtype=torch.int64, pin_memory=self._pinned)
        flat = buffer.numpy()
        for name, (start, room, real) in self._places.items():
            array = arrays[name]
            place = flat[start : start + room]
            (place.view(np.float64) if real else place)[: len(array)] = array
            place[len(array) :] = 0
        return buffer

    def unpack(self, buffer: Tensor) -> Inputs:
        reals = buffer.view(torch.float64)
        return {
            name: (reals if real else buffer)[start : start + room]
            for name, (start, room, real) in self._places.items()
        }


class Launcher:
    """Runs small passes as CUDA graphs, since launching their kernels takes longer than they run.

    A call is filled up with zeros to the first of the dummy inputs that holds it. A larger call
    runs one operation at a time: the device is then busy for longer than the launches take.
    """

    @torch.inference_mode()
    def __init__(self, network: Network, device: torch.device, dummies: Sequence[Work]) -> None:
        self._network = network
        self._device = device
        self._graphs = _capture_graphs(network, dummies, device) if dummies else []

    def run(
        self, work: Work, begun: float = 0.0, share: float = 1.0
    ) -> Generator[float, None, list[Array]]:
        """`begun` and `share` place this call within its pass."""
        for graph in self._graphs:
            if graph.holds(work):
                graph.replay(work)
                return self._download(graph.outputs, work)
        packing = Packing(work.arrays, self._device)
        buffer = packing.pack(work.arrays).to(self._device, non_blocking=True)
        running = self._network(packing.unpack(buffer), work)
        while True:
            try:
                done = next(running)
            except StopIteration as finished:
                return self._download(finished.value, work)
            yield begun + share * done

    def _download(self, outputs: Sequence[Tensor], work: Work) -> list[Array]:
        copies = [output[: work.results].to("cpu", non_blocking=True) for output in outputs]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return [copy.numpy() for copy in copies]


def _capture_graphs(
    network: Network, dummies: Sequence[Work], device: torch.device
) -> list[_Graph]:
    # One graph runs at a time and is read at once, so all can work in the largest's memory.
    pool = torch.cuda.graph_pool_handle()
    # Graphs of one stream share its cuBLAS workspace, and torch 2.12 frees that when any of them
    # is destroyed. So only graphs that are destroyed together may share a stream.
    stream = torch.cuda.Stream(device)
    largest_first = [_Graph(network, dummy, device, pool, stream) for dummy in reversed(dummies)]
    return largest_first[::-1]


class _Graph:
    def __init__(
        self,
        network: Network,
        dummy: Work,
        device: torch.device,
        pool: Any,
        stream: torch.cuda.Stream,
    ) -> None:
        self._variant = dummy.variant
        self._packing = Packing(dummy.arrays, device)
        self._buffer = torch.zeros(self._packing.size, dtype=torch.int64, device=device)
        inputs = self._packing.unpack(self._buffer)
        # Kernels are compiled, and a stream's workspace is made, on first use. Neither can be
        # recorded. The weights and the buffer were written on the current stream.
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            finish(network(inputs, dummy))
        self._graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self._graph, pool=pool, stream=stream):
                self.outputs = finish(network(inputs, dummy))
        except Exception as error:
            raise CaptureFailed(describe(error)) from error

    def holds(self, work: Work) -> bool:
        return work.variant == self._variant and self._packing.holds(work.arrays)

    def replay(self, work: Work) -> None:
        self._buffer.copy_(self._packing.pack(work.arrays), non_blocking=True)
        self._graph.replay()
