"""Sundial's executor, for the `packed` strategy."""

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

# The model adds this to a series' standard deviation, so that a constant is not divided by zero.
_EPSILON = 1e-5


class _State(NamedTuple):
    """What a series keeps between passes. The level and the scale are those of its first pass."""

    cache: Cache
    level: float
    scale: float


class Sundial(Executor):
    """Runs the decoder and then the sampler for many series.

    The answer is the mean of a series' samples. The next pass reads their lower median, still
    normalised.
    """

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._facts = facts
        self._device = checkpoint.device
        dummies = dummy_inputs(facts.patch_points, least_tokens=4)
        self._backbone = checkpoint.launcher(_Backbone(facts, checkpoint), dummies)
        sampler = Sampler(checkpoint, facts)
        self._sampler = checkpoint.launcher(sampler, sampler.dummy_inputs())

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        facts = self._facts
        layout = DecoderInputs(groups, facts)
        caches = {series: state.cache for series, state in layout.states.items()}
        caches = layout.open_caches(caches, layout.horizons > facts.pass_points, self._device)
        # Only the first pass normalises. Later ones keep its level and scale for their answers.
        normalised = layout.per_series(lambda params: facts.ignores_level(params.options))
        normalised[list(layout.states)] = False
        work, result_rows = layout.work(caches, normalised)
        sampler_work = layout.per_series(lambda params: facts.sampler_work(params.options)).sum()
        backbone_share = float(layout.tokens.sum() / (layout.tokens.sum() + sampler_work))
        backbone_outputs = yield from self._backbone.run(work, 0, backbone_share)
        last_states, level, scale = (output[result_rows] for output in backbone_outputs)
        for series, state in layout.states.items():
            level[series] = state.level
            scale[series] = state.scale
        caches = layout.caches_after_pass(caches)

        # One run of the sampler serves all the groups that want the same number of samples.
        sample_counts = layout.per_series(
            lambda params: facts.sample_count(params.options)
        ).tolist()
        results_by_start = {}
        for count in set(sample_counts):
            sharing = [
                (group, members)
                for group, members in layout
                if sample_counts[members.start] == count
            ]
            work = self._sampler_inputs(sharing, last_states, count)
            (samples,) = yield from self._sampler.run(work, backbone_share, 1 - backbone_share)
            start = 0
            for group, members in sharing:
                stop = start + len(group)
                results_by_start[members.start] = self._build_result(
                    group, members, samples[start:stop], level, scale, caches
                )
                start = stop
        return [results_by_start[members.start] for _, members in layout]

    def _sampler_inputs(
        self, sharing: Sequence[tuple[DecodeGroup, slice]], last_states: Array, sample_count: int
    ) -> Work:
        """Return the sampler's arrays. The series of a group have one seed, so they share noise."""
        shape = sample_count, self._facts.pass_points
        groups = [group for group, _ in sharing]
        noise = [
            _draw_noise(group.inputs.params.seed, shape, group.passes_done) for group in groups
        ]
        draws = np.arange(len(groups)).repeat([len(group) for group in groups])
        states_by_group = [last_states[members] for _, members in sharing]
        states = np.concatenate(states_by_group, axis=None, dtype=float)
        arrays = {"states": states, "noise": np.concatenate(noise), "draws": draws}
        return Work(arrays, len(draws), variant=sample_count)

    def _build_result(
        self,
        group: DecodeGroup,
        members: slice,
        samples: Series,
        level: Series,
        scale: Series,
        caches: Mapping[int, Cache],
    ) -> PassResult:
        """Return a group's new points and its next inputs, from [series, samples, points].

        `level`, `scale` and `caches` cover the whole pass, in which the group stands at `members`.
        """
        params = group.inputs.params
        step = self._facts.pass_points
        horizons = np.array(group.inputs.horizons)
        produced = np.minimum(horizons, step)
        needed = samples[..., : produced.max()].astype(np.float64)
        outputs = needed.mean(axis=1, keepdims=True)
        if params.quantiles:
            quantiles = self._facts.quantiles_of(needed, params.quantiles)
            outputs = np.concatenate([outputs, quantiles], axis=1)
        outputs = outputs * scale[members, None, None] + level[members, None, None]

        unfinished = None
        continuing = np.flatnonzero(horizons > step)
        if len(continuing):
            lower_median = (samples.shape[1] - 1) // 2
            medians = np.sort(samples[continuing], axis=1)[:, lower_median]
            next_values = medians.reshape(1, -1).astype(np.float64)
            steps_left = horizons[continuing] - step
            inputs = Batch.from_arrays(params, next_values, [step] * len(continuing), steps_left)
            states = [
                _State(caches[series], level[series], scale[series])
                for series in members.start + continuing
            ]
            unfinished = group.advanced(inputs, states)
        return PassResult(Ragged.from_padded(outputs.swapaxes(0, 1), produced), unfinished)


class _Backbone:
    """Maps `DecoderInputs` to each series' last state, [series, width], its level and its scale."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._patch = facts.patch_points
        self._embed = PatchMlp(checkpoint, "model.embed_layer", "silu", checkpoint.kernels)
        self._decoder = Decoder(checkpoint, facts, pre_norm=True)

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        patches, level, scale = patches_and_scaling(inputs, self._patch, _deviation)
        rows = inputs["rows"]
        scaled = (patches - level[rows, None]) / scale[rows, None]
        missing = patches.isnan()
        # Each token is a patch of values, followed by a mask of those that are not padding.
        features = torch.cat([scaled.float().masked_fill_(missing, 0), (~missing).float()], dim=1)
        last_states = yield from self._decoder.run(self._embed(features), inputs, work)
        return [last_states, level, scale]


def _deviation(squares: Tensor, count: Tensor) -> Tensor:
    return (squares / count).sqrt_().add_(_EPSILON)


@functools.lru_cache(maxsize=8)
def _draw_noise(seed: int, shape: tuple[int, int], earlier_draws: int) -> Series:
    """Return the flattened noise of a request's pass, which follows that of its earlier passes.

    It is drawn on the CPU, as in the model's pipeline, so that every device gives the same answer.
    """
    generator = torch.Generator().manual_seed(seed)
    for _ in range(earlier_draws):
        torch.randn(shape, generator=generator)
    return torch.randn(shape, generator=generator).double().numpy().ravel()
