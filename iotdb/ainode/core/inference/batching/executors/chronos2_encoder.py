"""Chronos-2's encoder: attention along time, attention across a series' columns, and an MLP."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ...api.ragged import Counts
from .attention import plan_attention
from .checkpoint import Checkpoint
from .linear import SparseInputLinear, make_linear
from .rotary import Rotary, pair_up, rotate_


@dataclass(frozen=True)
class Tokens:
    """Where each token belongs. Tokens of one-column series come first."""

    row_lengths: Counts
    row_outputs: Counts
    positions: Counts
    is_output: npt.NDArray[np.bool_]
    peers: Counts
    """Tokens with the same number attend to one another across targets; -1 has no peers."""


class _Layout:
    """The attention plans for a layer that computes all tokens, or only the output tokens."""

    def __init__(self, tokens: Tokens, outputs_only: bool, checkpoint: Checkpoint) -> None:
        device, upload = checkpoint.device, checkpoint.upload
        self.kept = upload(np.flatnonzero(tokens.is_output)) if outputs_only else None
        queries = tokens.row_outputs if outputs_only else tokens.row_lengths
        self.along_time = plan_attention(queries, tokens.row_lengths, False, device)
        peers = tokens.peers[tokens.is_output] if outputs_only else tokens.peers
        self.loners = int((peers < 0).sum())
        if self.loners < len(peers):
            peers = peers[self.loners :]
            _, group, sizes = np.unique(peers, return_inverse=True, return_counts=True)
            self.peer_order = upload(self.loners + np.lexsort((group, sizes[group])))
            self.across_targets = plan_attention(np.sort(sizes), np.sort(sizes), False, device)


class _Block:
    """Each norm's gain is folded into the matrix that follows it."""

    def __init__(self, checkpoint: Checkpoint, index: int, last: bool) -> None:
        prefix = f"encoder.block.{index}.layer"
        self._heads = heads = checkpoint.config["num_heads"]
        self._head_size = checkpoint.config["d_kv"]
        self._epsilon = checkpoint.config.get("layer_norm_epsilon", 1e-6)

        def after_norm(part: int, name: str) -> Tensor:
            gain = checkpoint[f"{prefix}.{part}.layer_norm.weight"]
            return checkpoint[f"{prefix}.{part}.{name}.weight"].mul_(gain)

        query, key, value = (after_norm(0, f"self_attention.{name}") for name in "qkv")
        query, key = pair_up(query, heads), pair_up(key, heads)
        self._late_query = make_linear(query) if last else None
        self._time_in = make_linear(torch.cat([key, value] if last else [query, key, value]))
        self._time_out = checkpoint.linear(f"{prefix}.0.self_attention.o")

        query, key, value = (after_norm(1, f"self_attention.{name}") for name in "qkv")
        output = checkpoint[f"{prefix}.1.self_attention.o.weight"]
        self._peers_in = make_linear(torch.cat([query, key, value]))
        self._peers_out = make_linear(output)
        # A token with no peers attends only to itself, which leaves one matrix.
        self._loner = make_linear((output.double() @ value.double()).float())

        self._expand = make_linear(after_norm(2, "mlp.wi"))
        self._contract = SparseInputLinear(checkpoint[f"{prefix}.2.mlp.wo.weight"])

    def __call__(self, hidden: Tensor, phases: Tensor, layout: _Layout) -> Tensor:
        hidden = self._attend_along_time(hidden, phases, layout)
        self._attend_across_targets_(hidden, layout)
        return self._contract.plus(self._expand.relu(normalise(hidden, self._epsilon)), hidden)

    def _attend_along_time(self, hidden: Tensor, phases: Tensor, layout: _Layout) -> Tensor:
        heads, normal = self._heads, normalise(hidden, self._epsilon)
        projected = self._time_in(normal).view(len(hidden), -1, self._head_size)
        rotate_(projected[:, :-heads], phases)
        if self._late_query is None:
            queries = projected[:, :heads]
        else:
            hidden = hidden[layout.kept]
            queries = self._late_query(normal[layout.kept]).view(len(hidden), heads, -1)
            rotate_(queries, phases[layout.kept])
        mixed = layout.along_time(queries, projected[:, -2 * heads : -heads], projected[:, -heads:])
        return self._time_out.plus(mixed, hidden)

    def _attend_across_targets_(self, hidden: Tensor, layout: _Layout) -> None:
        normal, loners = normalise(hidden, self._epsilon), layout.loners
        if loners:
            hidden[:loners].add_(self._loner(normal[:loners]))
        if loners < len(hidden):
            projected = self._peers_in(normal[layout.peer_order])
            mixed = layout.across_targets(
                *projected.view(-1, 3, self._heads, self._head_size).unbind(1)
            )
            hidden.index_add_(0, layout.peer_order, self._peers_out(mixed))


class Encoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, layers = checkpoint.config, checkpoint.config["num_layers"]
        self._checkpoint = checkpoint
        self._blocks = [_Block(checkpoint, n, last=n == layers - 1) for n in range(layers)]
        self._rotary = Rotary(config["d_kv"], config.get("rope_theta", 1e4), checkpoint.device)
        self._gain = checkpoint["encoder.final_layer_norm.weight"]
        self._epsilon = config.get("layer_norm_epsilon", 1e-6)

    def run(self, hidden: Tensor, tokens: Tokens) -> Generator[float, None, Tensor]:
        """The final states of the output tokens."""
        phases = self._rotary.phases(self._checkpoint.upload(tokens.positions))
        layout = _Layout(tokens, False, self._checkpoint)
        for done, block in enumerate(self._blocks[:-1], 1):
            hidden = block(hidden, phases, layout)
            yield done / len(self._blocks)
        hidden = self._blocks[-1](hidden, phases, _Layout(tokens, True, self._checkpoint))
        return normalise(hidden, self._epsilon).mul_(self._gain)


def normalise(hidden: Tensor, epsilon: float) -> Tensor:
    """RMS norm without the gain."""
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return hidden * length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
