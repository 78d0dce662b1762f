"""Stands in for CUDA graphs on the CPU, under the same rules.

A replay repeats the recorded operations on the recorded tensors, so whatever Python decided during
the capture stays decided. Reading a value on the host fails the capture, and memory that a graph
has not written holds NaN.
"""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

_THROUGH_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh")


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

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
        for operation in self.operations:
            operation()


def _again(run, result):
    for new, old in zip(tree_leaves(run()), tree_leaves(result), strict=True):
        if isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
            old.copy_(new)


def install(monkeypatch):
    launch = GridExecutor.__call__

    @contextlib.contextmanager
    def capture(graph, pool):
        def record(*args, **kwargs):
            graph.operations.append(partial(launch, *args, **kwargs))

        with monkeypatch.context() as patch, graph:
            patch.setattr(GridExecutor, "__call__", record)
            patch.setattr(torch.Tensor, "numpy", None)
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
