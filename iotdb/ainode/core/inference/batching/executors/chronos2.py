from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import torch

from ...api import Request, Series
from ..models.chronos2 import Chronos2Facts
from .base import Executor
from .checkpoint import Checkpoint, download
from .chronos2_encoder import Encoder, Indices, Tokens
from .patch_mlp import PatchMlp

Values = npt.NDArray[np.float64]
_SCALE_OF_A_CONSTANT = 1e-5


@dataclass(frozen=True)
class _State:
    request: Request
    context: Values
    """[paths, targets, points]. The first pass has one path."""
    outputs: tuple[int, ...]
    """Patches to predict in each remaining pass."""
    answers: tuple[Series, ...] = ()


@dataclass(frozen=True)
class _Prepared:
    """One request's rows, normalised and cut into patches."""

    level: Values
    scale: Values
    features: Values
    present: npt.NDArray[np.bool_]
    """[rows, patches + register + outputs]. A patch of gaps is dropped but keeps its position."""


class Chronos2(Executor[_State]):
    def __init__(self, facts: Chronos2Facts, checkpoint: Checkpoint) -> None:
        own = checkpoint.config["chronos_config"]
        self._facts = facts
        self._checkpoint = checkpoint
        self._time_scale = own.get("time_encoding_scale") or own["context_length"]
        self._arcsinh = own.get("use_arcsinh", False)
        self._embed = PatchMlp(checkpoint, "input_patch_embedding", "relu")
        self._register = checkpoint["shared.weight"][1:2]
        self._encoder = Encoder(checkpoint)
        self._head = PatchMlp(checkpoint, "output_patch_embedding", "relu")

    def begin(self, request: Request) -> _State:
        return _State(request, request.series[None], tuple(self._facts.output_patches(request)))

    def answer(self, state: _State) -> Series:
        return np.concatenate(state.answers, axis=1)[:, : state.request.horizon]

    @torch.inference_mode()
    def run_pass(self, states: Sequence[_State]) -> Generator[float, None, list[_State]]:
        # One-target requests first, and equal lengths next to each other.
        ordered = sorted(enumerate(states), key=lambda each: self._rank(each[1]))
        ready = [(state, self._prepare(state)) for _, state in ordered]
        final = yield from self._encoder.run(*self._lay_out(ready))
        predicted = download(self._head(final))
        after, end = {}, 0
        for (index, state), (_, prepared) in zip(ordered, ready, strict=True):
            start, end = end, end + len(prepared.present) * state.outputs[0]
            after[index] = self._advance(state, prepared, predicted[start:end])
        return [after[index] for index in range(len(states))]

    def _rank(self, state: _State) -> tuple[bool, int, int]:
        tokens = self._facts.patches(state.context.shape[-1]) + state.outputs[0]
        return state.request.targets > 1, tokens, state.outputs[0]

    def _prepare(self, state: _State) -> _Prepared:
        patch, points = self._facts.patch_points, state.context.shape[-1]
        rows = state.context.reshape(-1, points)
        patches = self._facts.patches(points)
        seen = ~np.isnan(rows)
        count = seen.sum(axis=1, keepdims=True)
        level = np.where(seen, rows, 0).sum(axis=1, keepdims=True) / count
        centred = np.where(seen, rows - level, 0)
        scale = np.sqrt(np.square(centred).sum(axis=1, keepdims=True) / count)
        scale[scale == 0] = _SCALE_OF_A_CONSTANT
        channels = np.zeros((3, len(rows), patches * patch))
        channels[0] = np.arange(-patches * patch, 0) / self._time_scale
        channels[1, :, -points:] = np.arcsinh(centred / scale) if self._arcsinh else centred / scale
        channels[2, :, -points:] = seen
        features = channels.reshape(3, len(rows), patches, patch).transpose(1, 2, 0, 3)
        present = np.ones((len(rows), patches + 1 + state.outputs[0]), bool)
        present[:, :patches] = features[:, :, 2].any(axis=-1)
        return _Prepared(level, scale, features[present[:, :patches]], present)

    def _lay_out(self, ready: Sequence[tuple[_State, _Prepared]]) -> tuple[torch.Tensor, Tokens]:
        """Embed every token. The register and the output tokens are the same for all rows."""
        patch, most_outputs = self._facts.patch_points, max(s.outputs[0] for s, _ in ready)
        future = np.zeros((most_outputs, 3, patch))
        future[:, 0] = np.arange(most_outputs * patch).reshape(-1, patch) / self._time_scale
        features = np.concatenate([future, *(prepared.features for _, prepared in ready)])
        embedded = self._embed(self._checkpoint.upload(features.reshape(-1, 3 * patch)))
        table = torch.cat([self._register, embedded])

        positions, past_register, peers, row_lengths, row_outputs = [], [], [], [], []
        next_peer = 0
        for state, prepared in ready:
            rows, width = prepared.present.shape
            row, position = np.nonzero(prepared.present)
            targets = state.request.targets
            positions.append(position)
            past_register.append(position - (width - 1 - state.outputs[0]))
            shared = next_peer + row // targets * width + position
            peers.append(shared if targets > 1 else np.full(len(row), -1))
            next_peer += rows * width
            row_lengths.append(prepared.present.sum(axis=1))
            row_outputs.append(np.full(rows, state.outputs[0]))
        source: Indices = np.concatenate(past_register)
        is_output, is_context = source > 0, source < 0
        source[is_context] = np.arange(1 + most_outputs, len(table))
        tokens = Tokens(
            row_lengths=np.concatenate(row_lengths),
            row_outputs=np.concatenate(row_outputs),
            positions=np.concatenate(positions),
            is_output=is_output,
            peers=np.concatenate(peers),
        )
        return table[self._checkpoint.upload(source)], tokens

    def _advance(self, state: _State, prepared: _Prepared, predicted: Values) -> _State:
        facts, (paths, targets, _) = self._facts, state.context.shape
        levels = facts.quantiles
        values: Values = predicted.reshape(paths * targets, -1)
        values = (np.sinh(values) if self._arcsinh else values) * prepared.scale + prepared.level
        values = values.reshape(paths, targets, -1, len(levels), facts.patch_points)
        values = values.swapaxes(3, 4).reshape(paths, targets, -1, len(levels))
        path_levels = facts.paths(state.request)
        quantiles = _merge_paths(values, path_levels, levels) if state.answers else values[0]
        answer = quantiles[..., levels.index(0.5)] if 0.5 in levels else quantiles.mean(axis=-1)
        state = replace(state, outputs=state.outputs[1:], answers=(*state.answers, answer))
        if not state.outputs:
            return state
        continued = np.moveaxis(quantiles[..., [levels.index(q) for q in path_levels]], -1, 0)
        history = np.broadcast_to(state.context, (len(path_levels), *state.context.shape[1:]))
        context = np.concatenate([history, continued], axis=-1)[..., -facts.context_points :]
        return replace(state, context=context)


def _merge_paths(values: Values, path_levels: Sequence[float], levels: Sequence[float]) -> Values:
    """[paths, targets, points, levels] -> the quantiles of all paths' weighted predictions."""
    weights = np.outer(_mass(path_levels), _mass(levels)).ravel()
    samples = np.moveaxis(values, 0, 2).reshape(-1, len(weights))
    order = np.argsort(samples, axis=1)
    ranked = zip(
        np.cumsum(weights[order], axis=1), np.take_along_axis(samples, order, 1), strict=True
    )
    merged = [np.interp(levels, cumulative, ascending) for cumulative, ascending in ranked]
    return np.reshape(merged, values.shape[1:])


def _mass(levels: Sequence[float]) -> Values:
    """Each level stands for the probability between its two neighbours."""
    edges = np.array([0.0, *levels, 1.0])
    widths = edges[2:] - edges[:-2]
    return widths / widths.sum()
