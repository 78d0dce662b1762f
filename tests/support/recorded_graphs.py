"""Stands in for CUDA graphs on the CPU, under the same rules.

A replay repeats the recorded operations on the recorded tensors, so whatever Python decided during
the capture stays decided. Reading a value on the host fails the capture, and memory that a graph
has not written holds NaN. As in torch 2.12, the graphs of one stream share a cuBLAS workspace,
which is freed when any of them is destroyed.
"""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

_THROUGH_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh")


class Stream:
    def __init__(self, device=None):
        self.workspace = object()

    def wait_stream(self, other):
        """The CPU has already finished whatever was asked of it."""


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self._stream = None

    def __del__(self):
        if self._stream:
            self._stream.workspace = object()

    def capture_on(self, stream):
        self._stream = stream
        self._workspace = stream.workspace

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in _THROUGH_THE_HOST:
            raise RuntimeError(f"{name} is not permitted during a capture")
        run = partial(function, *args, **(kwargs or {}))
        result = run()
        if "empty" in name:
            self.operations.append(partial(result.fill_, torch.nan))
        else:
            self.operations.append(partial(_again, run, result))
        return result

    def replay(self):
        if self._workspace is not self._stream.workspace:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        for operation in self.operations:
            operation()


def _again(run, result):
    for new, old in zip(tree_leaves(run()), tree_leaves(result), strict=True):
        if isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
            old.copy_(new)


def install(monkeypatch):
    launch = GridExecutor.__call__
    shared_capture_stream = Stream()
    entered_streams = [Stream()]

    @contextlib.contextmanager
    def use_stream(stream):
        entered_streams.append(stream)
        try:
            yield
        finally:
            entered_streams.pop()

    @contextlib.contextmanager
    def capture(graph, pool, stream=shared_capture_stream):
        def record(*args, **kwargs):
            graph.operations.append(partial(launch, *args, **kwargs))

        graph.capture_on(stream)
        with monkeypatch.context() as patch, use_stream(stream), graph:
            patch.setattr(GridExecutor, "__call__", record)
            patch.setattr(torch.Tensor, "numpy", None)
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: entered_streams[-1])
