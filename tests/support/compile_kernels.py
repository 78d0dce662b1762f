"""Compiles the fused kernels for a GPU that need not be there, and runs none.

    python -m support.compile_kernels CAPABILITY ARITHMETIC...

The models have their published widths and heads. They have two layers, since no kernel depends on
the depth. It prints, as JSON, what each kernel needs of the card.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from iotdb.ainode.core.inference.families.benchmark import get_benchmark
from iotdb.ainode.core.inference.families.registry import packed_models
from iotdb.ainode.core.inference.nn.checkpoint import Setup, open_executor
from iotdb.ainode.core.inference.nn.packer import ExecutorPipeline
from iotdb.ainode.core.inference.worker.probes import extra_requests, probe_requests

from .small_models import facts_of

REPEAT_COUNTS = "num_layers", "num_decoder_layers", "num_hidden_layers", "num_sampling_steps"


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def published_models():
    """Yields a label, the model's id, its config and the shapes of its weights."""
    for model_id in packed_models():
        model = get_benchmark(model_id)
        yield model_id, model_id, model.config, model.shapes
    small = get_benchmark("chronos_bolt")
    config = small.config | {"d_model": 768, "d_ff": 3072, "num_heads": 12}
    base_sizes = {small.config[key]: config[key] for key in ("d_model", "d_ff", "num_heads")}
    shapes = {
        name: [base_sizes.get(size, size) for size in shape] for name, shape in small.shapes.items()
    }
    yield "chronos_bolt base", "chronos_bolt", config, shapes


def write_zero_checkpoint(folder, config, shapes):
    """Write a checkpoint of zeros as a sparse file, which takes no time or space."""
    shallow = config | {key: 2 for key in REPEAT_COUNTS if key in config}
    (folder / "config.json").write_text(json.dumps(shallow))
    tensors = {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += 4 * math.prod(shape)
        tensors[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(tensors).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def spilled_bytes(kernel):
    """What ptxas says that each thread stores for lack of registers."""
    ptx = kernel.asm["ptx"]
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    # Newer releases of Triton bring a second assembler, which also reads their newer PTX.
    ptxas = getattr(triton.knobs.nvidia, "ptxas_blackwell", triton.knobs.nvidia.ptxas)
    command = [ptxas.path, "-v", f"-arch={architecture}", "-o", os.devnull, "-"]
    log = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


def compile_for(capability, arithmetics):
    launched = set()
    run = JITFunction.run

    def compile_only(*args, **kwargs):
        launched.add(run(*args, **kwargs | {"warmup": True}))

    def skip_product(x, weight, bias=None):
        return x.new_zeros(*x.shape[:-1], len(weight))

    triton.runtime.driver.set_active(AbsentGpu(capability))
    JITFunction.run = compile_only
    torch.nn.functional.linear = skip_product

    first_users = {}
    late = set()
    for label, model_id, config, shapes in published_models():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_zero_checkpoint(folder, config, shapes)
            facts = facts_of(model_id, folder)
            probes = probe_requests(facts, facts.probes(), model_id)
            probes += extra_requests(facts, model_id)
            for arithmetic in arithmetics:
                launched.clear()
                executor = open_executor(facts, folder, "cpu", Setup(arithmetic, fused=True))
                forecast = ExecutorPipeline(facts, executor).forecast
                forecast(probes)
                at_load = launched.copy()
                for count in 1, 2, 16:
                    forecast([replace(probes[0], horizon=1)] * count)
                    forecast([probes[-1], probes[0]] * count)
                late |= launched - at_load
                first_users = dict.fromkeys(launched, f"{label} in {arithmetic}") | first_users
    return [
        {
            "name": kernel.name,
            "model": model,
            "shared_bytes": kernel.metadata.shared,
            "spilled_bytes": spilled_bytes(kernel),
            "compiled_after_load": kernel in late,
        }
        for kernel, model in first_users.items()
    ]


if __name__ == "__main__":
    # No kernel runs, so the networks pass on uninitialised memory.
    warnings.simplefilter("ignore", RuntimeWarning)
    torch.set_num_threads(1)
    print(json.dumps(compile_for(int(sys.argv[1]), sys.argv[2:])))
