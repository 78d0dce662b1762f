from __future__ import annotations

import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...api import Series
from ...api.batch import Batch
from ...nn.cache import Cache
from ...nn.checkpoint import Checkpoint
from ...nn.decoder import Decoder
from ...nn.executor import Cohort, Executor, Passed
from ...nn.launch import Array, Forward, Inputs, Network, Work
from ...nn.lineup import Lineup, blanks
from ...nn.patch_mlp import PatchMlp
from ...nn.scaling import cut_patches, moments
from .facts import SundialFacts
from .sampler import Sampler

_EPSILON = 1e-5


class _Memory(NamedTuple):
    cache: Cache
    level: float
    scale: float


class Sundial(Executor):
    """Answers with the mean of the samples, and feeds back their lower median, normalised."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._device = facts, checkpoint.device
        self._backbone = checkpoint.launcher(_Backbone(facts, checkpoint))
        self._sampler = checkpoint.launcher(Sampler(checkpoint, facts))

    @torch.inference_mode()
    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[Passed]]:
        facts, line = self._facts, Lineup(cohorts, self._facts)
        caches = {series: memory.cache for series, memory in line.memories.items()}
        caches = line.open_caches(caches, line.horizons > facts.step_points, self._device)
        # Only the first pass normalises. Later ones keep its statistics for their answers.
        revin = line.each(lambda params: facts.ignores_level(params.options))
        revin[list(line.memories)] = False
        work, places = line.work(caches, revin)
        sampling = line.each(lambda params: facts.sampler_work(params.options)).sum()
        share = float(line.tokens.sum() / (line.tokens.sum() + sampling))
        results = yield from self._backbone.run(work, 0, share)
        final, level, scale = (each[places] for each in results)
        for series, memory in line.memories.items():
            level[series], scale[series] = memory.level, memory.scale

        passed, caches = {}, line.extended(caches)
        for count in {facts.samples(cohort.inputs.params.options) for cohort in cohorts}:
            alike = [each for each in line if facts.samples(each[0].inputs.params.options) == count]
            work, end = self._sampling(alike, final, count), 0
            (sampled,) = yield from self._sampler.run(work, share, 1 - share)
            for cohort, members in alike:
                samples = sampled[end : (end := end + len(cohort.inputs))]
                passed[members.start] = self._passed(cohort, members, samples, level, scale, caches)
        return [passed[members.start] for _, members in line]

    def _sampling(self, alike: Sequence[tuple[Cohort, slice]], final: Array, samples: int) -> Work:
        shape, cohorts = (samples, self._facts.step_points), [cohort for cohort, _ in alike]
        noise = [_draw(each.inputs.params.seed, shape, each.passes_done) for each in cohorts]
        draws = np.arange(len(cohorts)).repeat([len(each.inputs) for each in cohorts])
        states = np.concatenate([final[members] for _, members in alike], axis=None, dtype=float)
        arrays = {"states": states, "noise": np.concatenate(noise), "draws": draws}
        return Work(arrays, len(draws), samples)

    def _passed(
        self,
        cohort: Cohort,
        members: slice,
        samples: Series,
        level: Series,
        scale: Series,
        caches: Mapping[int, Cache],
    ) -> Passed:
        params, horizons, step = (
            cohort.inputs.params,
            np.array(cohort.inputs.horizons),
            samples.shape[2],
        )
        produced, rest = np.minimum(horizons, step), None
        needed = samples[..., : produced.max()].astype(np.float64)
        rows = needed.mean(axis=1, keepdims=True)
        if params.quantiles:
            rows = np.concatenate(
                [rows, self._facts.quantiles_of(needed, params.quantiles)], axis=1
            )
        rows = rows * scale[members, None, None] + level[members, None, None]
        if len(going := np.flatnonzero(horizons > step)):
            fed = np.sort(samples[going], axis=1)[:, (samples.shape[1] - 1) // 2].reshape(1, -1)
            inputs = Batch(
                params,
                fed.astype(np.float64),
                [step] * len(going),
                (horizons[going] - step).tolist(),
            )
            memories = [_Memory(caches[n], level[n], scale[n]) for n in members.start + going]
            rest = Cohort(inputs, cohort.passes_done + 1, memories)
        wanted = np.arange(rows.shape[2]) < produced[:, None]
        return Passed(rows.swapaxes(0, 1)[:, wanted], produced.tolist(), rest)


class _Backbone(Network):
    """From a `Lineup` to each series' last state, level and scale."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._patch = facts.patch_points
        self._embed = PatchMlp(checkpoint, "model.embed_layer", "silu", checkpoint.kernels)
        self._decoder = Decoder(checkpoint, facts, pre_norm=True)

    def forward(self, inputs: Inputs, work: Work) -> Forward:
        rows, raw, patches = (
            inputs["rows"],
            inputs["normalised"] == 0,
            cut_patches(inputs, self._patch),
        )
        count, level, squares = moments(patches, rows, len(raw))
        level = level.masked_fill_(raw, 0)
        scale = (squares / count).sqrt_().add_(_EPSILON).masked_fill_(raw, 1)
        # Each token is a patch of values followed by a mask of those that are real.
        scaled, missing = (patches - level[rows, None]) / scale[rows, None], patches.isnan()
        features = torch.cat([scaled.float().masked_fill_(missing, 0), (~missing).float()], dim=1)
        return [(yield from self._decoder.run(self._embed(features), inputs, work)), level, scale]

    def blanks(self) -> Iterable[Work]:
        return blanks(self._patch, least_tokens=4)


@functools.lru_cache(maxsize=8)
def _draw(seed: int, shape: tuple[int, int], earlier_draws: int) -> Series:
    """Always on the CPU, as the model's pipeline does, so that every device agrees."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(earlier_draws):
        torch.randn(shape, generator=generator)
    return torch.randn(shape, generator=generator).double().numpy().ravel()
