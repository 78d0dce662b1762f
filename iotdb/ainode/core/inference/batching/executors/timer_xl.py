from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

import numpy as np
import torch

from ...api import Series
from ...api.batch import Batch
from ...api.ragged import Counts
from ..models.timer_xl import TimerFacts
from .base import Cohort, Executor, Passed
from .checkpoint import Checkpoint, download
from .decoder import Cache, Decoder, Feeds
from .lineup import Lineup


class TimerXl(Executor):
    """Each pass normalises only the points it feeds, while cached keys keep their old scaling.

    That is the model's own rule, and the reason why a series cannot be recomputed from its
    extension.
    """

    def __init__(self, facts: TimerFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._checkpoint = facts, checkpoint
        self._embed = checkpoint.linear("model.embed_layer.emb")
        self._decoder = Decoder(checkpoint, facts, pre_norm=False)
        self._heads = [checkpoint.linear(f"lm_heads.{n}") for n in range(len(facts.head_points))]
        self._head_points = np.array(facts.head_points)

    @torch.inference_mode()
    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[Passed]]:
        line, patch = Lineup(cohorts), self._facts.patch_points
        normalised, level, scale = self._normalise(line)
        # TimerFacts.head_for, for every series at once.
        heads = (self._head_points[1:] <= line.horizons[:, None]).cumprod(axis=1).sum(axis=1)
        produced = np.minimum(self._head_points[heads], line.horizons)
        feeds = Feeds.of(line.points // patch, produced < line.horizons, line.memories)
        tokens = self._embed(self._checkpoint.upload(normalised.reshape(-1, patch)))
        final, caches = yield from self._decoder.run(tokens, feeds)

        outputs = np.zeros((len(heads), produced.max()))
        for head in set(heads.tolist()):
            own, chosen = download(self._heads[head](final))[:, : outputs.shape[1]], heads == head
            outputs[chosen, : own.shape[1]] = own[chosen]
        outputs = outputs * scale[:, None] + level[:, None]
        return [
            _passed(cohort, members.start, outputs[members], produced[members], caches)
            for cohort, members in line
        ]

    def _normalise(self, line: Lineup) -> tuple[Series, Series, Series]:
        revin = line.each(lambda ask: self._facts.ignores_level(ask.options))
        level = np.where(revin, line.sums(line.values) / line.points, 0.0)
        centred = line.values - level.repeat(line.points)
        scale = np.where(revin, np.sqrt(line.sums(np.square(centred)) / (line.points - 1)), 1.0)
        return centred / np.where(scale == 0, 1.0, scale).repeat(line.points), level, scale


def _passed(
    cohort: Cohort, first: int, outputs: Series, produced: Counts, caches: Mapping[int, Cache]
) -> Passed:
    wanted = np.arange(outputs.shape[1]) < produced[:, None]
    left, rest = np.array(cohort.inputs.horizons) - produced, None
    if len(going := np.flatnonzero(left)):
        fed = outputs[going][wanted[going]][None]
        inputs = Batch(cohort.inputs.ask, fed, produced[going].tolist(), left[going].tolist())
        rest = Cohort(inputs, cohort.passes_done + 1, [caches[first + n] for n in going.tolist()])
    return Passed(outputs[wanted][None], produced.tolist(), rest)
