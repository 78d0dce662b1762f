"""Compiles the fused kernels for a GPU that need not be there, and runs none.

    python -m support.compile_kernels CAPABILITY ARITHMETIC NAME=FOLDER...

Prints, as JSON, each kernel's shared memory, and how many were first needed after the probes.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from iotdb.ainode.core.inference.batching.packer import ExecutorPipeline
from iotdb.ainode.core.inference.nn.checkpoint import Setup, open_executor
from iotdb.ainode.core.inference.worker.probes import extra_requests, probe_requests

from .small_models import facts_of


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_for(capability, arithmetic, folders):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    kernels, run, late = set(), JITFunction.run, 0
    JITFunction.run = lambda *args, **kwargs: kernels.add(run(*args, **kwargs | {"warmup": True}))
    for name, folder in folders.items():
        facts = facts_of(name, Path(folder))
        executor = open_executor(facts, Path(folder), "cpu", Setup(arithmetic, fused=True))
        forecast = ExecutorPipeline(facts, executor).forecast
        probes = probe_requests(facts, facts.probes(), name) + extra_requests(facts, name)
        forecast(probes)
        early = len(kernels)
        for count in 1, 2, 16:
            forecast([replace(probes[0], horizon=1)] * count)
            forecast([probes[-1], probes[0]] * count)
        late += len(kernels) - early
    return kernels, late


if __name__ == "__main__":
    torch.set_num_threads(1)
    folders = dict(each.split("=", 1) for each in sys.argv[3:])
    kernels, late = compile_for(int(sys.argv[1]), sys.argv[2], folders)
    print(json.dumps({"shared": [(k.name, k.metadata.shared) for k in kernels], "late": late}))
