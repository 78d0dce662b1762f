"""Chronos-2's encoder: attention along time, attention across a series' columns, and an MLP."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace

import torch
from torch import Tensor

from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Kernels, Norm, Operand
from ...nn.launch import Inputs
from ...nn.rotary import Rotary, pair_up

Loners = tuple[int, int] | None


class _Layout:
    """The attention plans for a layer that computes all tokens, or only the output tokens."""

    def __init__(
        self, inputs: Inputs, loners: Loners, outputs_only: bool, kernels: Kernels
    ) -> None:
        self.kept, prefix = inputs["kept"], "kept_" if outputs_only else ""
        queries = inputs["outputs" if outputs_only else "lengths"]
        self.along_time = kernels.attention(queries, inputs["lengths"])
        self.loners = None if loners is None else loners[outputs_only]
        if loners is not None:
            self.peer_order, self.peer_places = inputs[f"{prefix}order"], inputs[f"{prefix}places"]
            sizes = inputs[f"{prefix}sizes"]
            self.across_targets = kernels.attention(sizes, sizes)


class _Block:
    """Each norm's gain is folded into the matrix that follows it."""

    def __init__(self, checkpoint: Checkpoint, index: int, last: bool) -> None:
        prefix, config = f"encoder.block.{index}.layer", checkpoint.config
        self._kernels = kernels = checkpoint.kernels
        self._heads = heads = config["num_heads"]
        self._head_size = config["d_kv"]
        self.norm = self._next_norm = Norm(config.get("layer_norm_epsilon", 1e-6), centred=False)
        if last:
            gain = checkpoint["encoder.final_layer_norm.weight"]
            self._next_norm = replace(self.norm, gain=gain, replaces=True)

        def after_norm(part: int, name: str) -> Tensor:
            gain = checkpoint[f"{prefix}.{part}.layer_norm.weight"]
            return checkpoint[f"{prefix}.{part}.{name}.weight"].mul_(gain)

        query, key, value = (after_norm(0, f"self_attention.{name}") for name in "qkv")
        query, key = pair_up(query, heads), pair_up(key, heads)
        self._late_query = kernels.linear(query) if last else None
        self._time_in = kernels.linear(torch.cat([key, value] if last else [query, key, value]))
        self._time_out = checkpoint.linear(f"{prefix}.0.self_attention.o")

        query, key, value = (after_norm(1, f"self_attention.{name}") for name in "qkv")
        output = checkpoint[f"{prefix}.1.self_attention.o.weight"]
        self._peers_in = kernels.linear(torch.cat([query, key, value]))
        self._peers_out = kernels.linear(output)
        # A token with no peers attends only to itself, which leaves one matrix.
        self._loner = kernels.linear((output.double() @ value.double()).float())

        self._expand = kernels.linear(after_norm(2, "mlp.wi"))
        self._contract = kernels.linear_after_relu(checkpoint[f"{prefix}.2.mlp.wo.weight"])

    def __call__(
        self, hidden: Tensor, normal: Operand, phases: Tensor, layout: _Layout
    ) -> tuple[Tensor, Operand]:
        hidden, normal = self._attend_along_time(hidden, normal, phases, layout)
        hidden, normal = self._attend_across_targets(hidden, normal, layout)
        active = self._kernels.activate(self._expand, normal, "relu")
        return self._kernels.add_normalise(self._contract, active, hidden, self._next_norm)

    def _attend_along_time(
        self, hidden: Tensor, normal: Operand, phases: Tensor, layout: _Layout
    ) -> tuple[Tensor, Operand]:
        kernels, heads, kept = self._kernels, self._heads, layout.kept
        if self._late_query is None:
            projected = kernels.rotate(self._time_in, normal, phases, 2 * heads)
            queries, known = projected[:, :heads], projected[:, heads:]
        else:
            hidden, known = hidden[kept], kernels.rotate(self._time_in, normal, phases, heads)
            queries = kernels.rotate(self._late_query, normal[kept], phases[kept], heads)
        mixed = layout.along_time(queries, known, 0)
        return kernels.add_normalise(self._time_out, mixed, hidden, self.norm)

    def _attend_across_targets(
        self, hidden: Tensor, normal: Operand, layout: _Layout
    ) -> tuple[Tensor, Operand]:
        kernels, heads, loners = self._kernels, self._heads, layout.loners
        if loners is None:
            return kernels.add_normalise(self._loner, normal, hidden, self.norm)
        projected = kernels.project(self._peers_in, normal[loners:][layout.peer_order])
        projected = projected.view(-1, 3 * heads, self._head_size)
        mixed = layout.across_targets(projected[:, :heads], projected[:, heads:], 0)
        mixed = mixed[layout.peer_places]
        peers = kernels.add_normalise(self._peers_out, mixed, hidden[loners:], self.norm)
        if not loners:
            return peers
        alone = kernels.add_normalise(self._loner, normal[:loners], hidden[:loners], self.norm)
        return torch.cat([alone[0], peers[0]]), torch.cat([alone[1], peers[1]])


class Encoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, layers = checkpoint.config, checkpoint.config["num_layers"]
        self._kernels = checkpoint.kernels
        self._blocks = [_Block(checkpoint, n, last=n == layers - 1) for n in range(layers)]
        self._rotary = Rotary(config["d_kv"], config.get("rope_theta", 1e4), checkpoint.device)

    def run(self, hidden: Tensor, inputs: Inputs, loners: Loners) -> Generator[float, None, Tensor]:
        """The final states of the output tokens."""
        phases = self._rotary.phases(inputs["positions"])
        layout = _Layout(inputs, loners, False, self._kernels)
        hidden, normal = self._kernels.normalise(hidden, self._blocks[0].norm)
        for done, block in enumerate(self._blocks[:-1], 1):
            hidden, normal = block(hidden, normal, phases, layout)
            yield done / len(self._blocks)
        layout = _Layout(inputs, loners, True, self._kernels)
        return self._blocks[-1](hidden, normal, phases, layout)[0]
