from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...api import Series
from ...api.batch import Batch
from ...api.ragged import spans
from ..models.sundial import SundialFacts
from .base import Cohort, Executor, Passed
from .checkpoint import Checkpoint, download
from .decoder import Cache, Decoder, Feeds
from .lineup import Lineup
from .patch_mlp import PatchMlp
from .sundial_sampler import Sampler

_EPSILON = 1e-5


class _Memory(NamedTuple):
    cache: Cache
    level: float
    scale: float


class Sundial(Executor):
    """Answers with the mean of the samples, and feeds back their lower median, normalised."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._checkpoint = facts, checkpoint
        self._embed = PatchMlp(checkpoint, "model.embed_layer", "silu")
        self._decoder = Decoder(checkpoint, facts, pre_norm=True)
        self._sampler = Sampler(checkpoint, facts)

    @torch.inference_mode()
    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[Passed]]:
        facts, line = self._facts, Lineup(cohorts)
        normalised, level, scale = self._normalise(line)
        caches = {series: memory.cache for series, memory in line.memories.items()}
        patches = -(-line.points // facts.patch_points)
        feeds = Feeds.of(patches, line.horizons > facts.step_points, caches)
        tokens = self._embed(self._checkpoint.upload(self._cut(normalised, line, feeds)))
        sampling = int(line.each(lambda ask: facts.sampler_work(ask.options)).sum())
        share = len(tokens) / (len(tokens) + sampling)
        final, caches = yield from self._decoder.run(tokens, feeds, share)

        passed = {}
        for count in {facts.samples(cohort.inputs.ask.options) for cohort in cohorts}:
            alike = [each for each in line if facts.samples(each[0].inputs.ask.options) == count]
            conditions = torch.cat([final[members] for _, members in alike])
            noise = torch.cat([self._noise(cohort, count) for cohort, _ in alike])
            sampled, end = download((yield from self._sampler.run(conditions, noise, share))), 0
            for cohort, members in alike:
                samples = sampled[end : (end := end + len(cohort.inputs))]
                passed[members.start] = self._passed(cohort, members, samples, level, scale, caches)
        return [passed[members.start] for _, members in line]

    def _normalise(self, line: Lineup) -> tuple[Series, Series, Series]:
        """Only the first pass does. Later ones keep its statistics for their answers."""
        revin = line.each(lambda ask: self._facts.ignores_level(ask.options))
        revin[list(line.memories)] = False
        level = np.where(revin, line.sums(line.values) / line.points, 0.0)
        centred = line.values - level.repeat(line.points)
        scale = np.where(revin, np.sqrt(line.sums(np.square(centred)) / line.points) + _EPSILON, 1)
        normalised = centred / scale.repeat(line.points)
        for series, memory in line.memories.items():
            level[series], scale[series] = memory.level, memory.scale
        return normalised, level, scale

    def _cut(self, values: Series, line: Lineup, feeds: Feeds) -> Series:
        """Each token is a patch of values followed by a mask of those that are real."""
        patch = self._facts.patch_points
        ends = np.cumsum(feeds.tokens) * patch
        channels, places = np.zeros((2, ends[-1])), spans(ends - line.points, line.points)
        channels[0, places] = values
        channels[1, places] = 1
        return channels.reshape(2, -1, patch).swapaxes(0, 1).reshape(-1, 2 * patch)

    def _noise(self, cohort: Cohort, samples: int) -> Tensor:
        shape = samples, self._facts.step_points
        noise = _draw(cohort.inputs.ask.seed, shape, cohort.passes_done)
        return noise.expand(len(cohort.inputs), *shape)

    def _passed(
        self,
        cohort: Cohort,
        members: slice,
        samples: Series,
        level: Series,
        scale: Series,
        caches: Mapping[int, Cache],
    ) -> Passed:
        ask, horizons, step = cohort.inputs.ask, np.array(cohort.inputs.horizons), samples.shape[2]
        produced, rest = np.minimum(horizons, step), None
        needed = samples[..., : produced.max()]
        rows = needed.mean(axis=1, keepdims=True)
        if ask.quantiles:
            rows = np.concatenate([rows, self._facts.quantiles_of(needed, ask.quantiles)], axis=1)
        rows = rows * scale[members, None, None] + level[members, None, None]
        if len(going := np.flatnonzero(horizons > step)):
            fed = np.sort(samples[going], axis=1)[:, (samples.shape[1] - 1) // 2].reshape(1, -1)
            inputs = Batch(ask, fed, [step] * len(going), (horizons[going] - step).tolist())
            memories = [_Memory(caches[n], level[n], scale[n]) for n in members.start + going]
            rest = Cohort(inputs, cohort.passes_done + 1, memories)
        wanted = np.arange(rows.shape[2]) < produced[:, None]
        return Passed(rows.swapaxes(0, 1)[:, wanted], produced.tolist(), rest)


@functools.lru_cache(maxsize=8)
def _draw(seed: int, shape: tuple[int, int], earlier_draws: int) -> Tensor:
    """Always on the CPU, as the model's pipeline does, so that every device agrees."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(earlier_draws):
        torch.randn(shape, generator=generator)
    return torch.randn(shape, generator=generator)
