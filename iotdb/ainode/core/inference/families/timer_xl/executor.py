from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...api import Batch, Ragged, Series
from ...api.ragged import Counts, starts_of
from ...nn.cache import Cache
from ...nn.checkpoint import Checkpoint
from ...nn.decoder_inputs import DecoderInputs, dummy_inputs
from ...nn.executor import DecodeGroup, Executor, PassResult
from ...nn.launch import Forward, Inputs, Work
from ..thuml.decoder import Decoder, patches_and_scaling
from .facts import TimerFacts


class TimerXl(Executor):
    """Each pass normalises only the points it feeds, while cached keys keep their old scaling.

    That is the model's own rule, and the reason why a series cannot be recomputed from its
    extension.
    """

    def __init__(self, facts: TimerFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._device = facts, checkpoint.device
        dummies = dummy_inputs(facts.patch_points, least_tokens=1)
        self._launcher = checkpoint.launcher(_Network(facts, checkpoint), dummies)
        self._head_points = np.array(facts.head_points)

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        layout, sizes = DecoderInputs(groups, self._facts), self._head_points
        # TimerFacts.head_for, for every series at once.
        heads = (sizes[1:] <= layout.horizons[:, None]).cumprod(axis=1).sum(axis=1)
        produced = np.minimum(sizes[heads], layout.horizons)
        caches = layout.open_caches(layout.states, produced < layout.horizons, self._device)
        revin = layout.per_series(lambda params: self._facts.ignores_level(params.options))
        work, places = layout.work(caches, revin)
        (predicted,) = yield from self._launcher.run(work)

        firsts = places * predicted.shape[1] + starts_of(sizes)[heads]
        outputs = predicted.take(firsts[:, None] + np.arange(produced.max()), mode="clip")
        caches = layout.extended(caches)
        return [
            _result(group, members.start, outputs[members], produced[members], caches)
            for group, members in layout
        ]


class _Network:
    """From `DecoderInputs` to every head's points for each series, in the inputs' own units."""

    def __init__(self, facts: TimerFacts, checkpoint: Checkpoint) -> None:
        self._patch = facts.patch_points
        self._embed = checkpoint.float32_linear("model.embed_layer.emb")
        self._decoder = Decoder(checkpoint, facts, pre_norm=False)
        heads = [checkpoint[f"lm_heads.{n}.weight"] for n in range(len(facts.head_points))]
        self._heads = checkpoint.float32_kernels.linear(torch.cat(heads))

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        patches, level, scale = patches_and_scaling(inputs, self._patch, _sample_deviation)
        rows, level, scale = inputs["rows"], level[:, None], scale[:, None]
        scaled = (patches - level[rows]) / scale.masked_fill(scale == 0, 1)[rows]
        final = yield from self._decoder.run(self._embed(scaled.float()), inputs, work)
        return [self._heads(final).double().mul_(scale).add_(level)]


def _sample_deviation(squares: Tensor, count: Tensor) -> Tensor:
    return (squares / (count - 1)).sqrt_()


def _result(
    group: DecodeGroup, first: int, outputs: Series, produced: Counts, caches: Mapping[int, Cache]
) -> PassResult:
    predicted = Ragged.from_padded(outputs[None], produced)
    left = np.array(group.inputs.horizons) - produced
    if not len(going := np.flatnonzero(left)):
        return PassResult(predicted)
    inputs = Batch(group.inputs.params, predicted.take(going), Ragged.without_rows(left[going]))
    states = [caches[first + index] for index in going.tolist()]
    return PassResult(predicted, group.advanced(inputs, states))
