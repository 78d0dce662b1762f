from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...api import Batch, Ragged, Series
from ...nn.cache import Cache
from ...nn.checkpoint import Checkpoint
from ...nn.decoder_inputs import DecoderInputs, dummy_inputs
from ...nn.executor import DecodeGroup, Executor, PassResult
from ...nn.launch import Array, Forward, Inputs, Work
from ...nn.patches import PatchMlp
from ..thuml.decoder import Decoder, patches_and_scaling
from .facts import SundialFacts
from .sampler import Sampler

_EPSILON = 1e-5


class _State(NamedTuple):
    cache: Cache
    level: float
    scale: float


class Sundial(Executor):
    """Answers with the mean of the samples, and feeds back their lower median, normalised."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._device = facts, checkpoint.device
        dummies = dummy_inputs(facts.patch_points, least_tokens=4)
        self._backbone = checkpoint.launcher(_Backbone(facts, checkpoint), dummies)
        sampler = Sampler(checkpoint, facts)
        self._sampler = checkpoint.launcher(sampler, sampler.dummy_inputs())

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        facts, layout = self._facts, DecoderInputs(groups, self._facts)
        caches = {series: state.cache for series, state in layout.states.items()}
        caches = layout.open_caches(caches, layout.horizons > facts.step_points, self._device)
        # Only the first pass normalises. Later ones keep its statistics for their answers.
        revin = layout.per_series(lambda params: facts.ignores_level(params.options))
        revin[list(layout.states)] = False
        work, places = layout.work(caches, revin)
        sampling = layout.per_series(lambda params: facts.sampler_work(params.options)).sum()
        share = float(layout.tokens.sum() / (layout.tokens.sum() + sampling))
        results = yield from self._backbone.run(work, 0, share)
        final, level, scale = (result[places] for result in results)
        for series, state in layout.states.items():
            level[series], scale[series] = state.level, state.scale

        done, caches = {}, layout.extended(caches)
        counts = layout.per_series(lambda params: facts.samples(params.options)).tolist()
        for count in set(counts):
            alike = [
                (group, members) for group, members in layout if counts[members.start] == count
            ]
            work, end = self._sampling(alike, final, count), 0
            (sampled,) = yield from self._sampler.run(work, share, 1 - share)
            for group, members in alike:
                samples = sampled[end : (end := end + len(group))]
                done[members.start] = self._result(group, members, samples, level, scale, caches)
        return [done[members.start] for _, members in layout]

    def _sampling(
        self, alike: Sequence[tuple[DecodeGroup, slice]], final: Array, samples: int
    ) -> Work:
        shape, groups = (samples, self._facts.step_points), [group for group, _ in alike]
        noise = [_draw(group.inputs.params.seed, shape, group.passes_done) for group in groups]
        draws = np.arange(len(groups)).repeat([len(group) for group in groups])
        states = np.concatenate([final[members] for _, members in alike], axis=None, dtype=float)
        arrays = {"states": states, "noise": np.concatenate(noise), "draws": draws}
        return Work(arrays, len(draws), samples)

    def _result(
        self,
        group: DecodeGroup,
        members: slice,
        samples: Series,
        level: Series,
        scale: Series,
        caches: Mapping[int, Cache],
    ) -> PassResult:
        params, step = group.inputs.params, self._facts.step_points
        horizons = np.array(group.inputs.horizons)
        produced = np.minimum(horizons, step)
        unfinished = None
        needed = samples[..., : produced.max()].astype(np.float64)
        rows = needed.mean(axis=1, keepdims=True)
        if params.quantiles:
            bands = self._facts.quantiles_of(needed, params.quantiles)
            rows = np.concatenate([rows, bands], axis=1)
        rows = rows * scale[members, None, None] + level[members, None, None]
        if len(going := np.flatnonzero(horizons > step)):
            fed = np.sort(samples[going], axis=1)[:, (samples.shape[1] - 1) // 2].reshape(1, -1)
            left = horizons[going] - step
            inputs = Batch.from_arrays(params, fed.astype(np.float64), [step] * len(going), left)
            states = [_State(caches[n], level[n], scale[n]) for n in members.start + going]
            unfinished = group.advanced(inputs, states)
        return PassResult(Ragged.from_padded(rows.swapaxes(0, 1), produced), unfinished)


class _Backbone:
    """From `DecoderInputs` to each series' last state, level and scale."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._patch = facts.patch_points
        self._embed = PatchMlp(checkpoint, "model.embed_layer", "silu", checkpoint.kernels)
        self._decoder = Decoder(checkpoint, facts, pre_norm=True)

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        patches, level, scale = patches_and_scaling(inputs, self._patch, _deviation)
        rows = inputs["rows"]
        # Each token is a patch of values followed by a mask of those that are real.
        scaled, missing = (patches - level[rows, None]) / scale[rows, None], patches.isnan()
        features = torch.cat([scaled.float().masked_fill_(missing, 0), (~missing).float()], dim=1)
        return [(yield from self._decoder.run(self._embed(features), inputs, work)), level, scale]


def _deviation(squares: Tensor, count: Tensor) -> Tensor:
    return (squares / count).sqrt_().add_(_EPSILON)


@functools.lru_cache(maxsize=8)
def _draw(seed: int, shape: tuple[int, int], earlier_draws: int) -> Series:
    """Always on the CPU, as the model's pipeline does, so that every device agrees."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(earlier_draws):
        torch.randn(shape, generator=generator)
    return torch.randn(shape, generator=generator).double().numpy().ravel()
