from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence

import numpy as np
import torch

from ...api import Series
from ...api.batch import Batch
from ...api.ragged import Counts, starts_of
from ...nn.cache import Cache
from ...nn.checkpoint import Checkpoint
from ...nn.decoder import Decoder
from ...nn.executor import Cohort, Executor, Passed
from ...nn.launch import Forward, Inputs, Network, Work
from ...nn.linear import make_linear
from ...nn.lineup import Lineup, blanks
from ...nn.scaling import cut_patches, moments
from .facts import TimerFacts


class TimerXl(Executor):
    """Each pass normalises only the points it feeds, while cached keys keep their old scaling.

    That is the model's own rule, and the reason why a series cannot be recomputed from its
    extension.
    """

    def __init__(self, facts: TimerFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._device = facts, checkpoint.device
        self._launcher = checkpoint.launcher(_Network(facts, checkpoint))
        self._head_points = np.array(facts.head_points)

    @torch.inference_mode()
    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[Passed]]:
        line, sizes = Lineup(cohorts, self._facts), self._head_points
        # TimerFacts.head_for, for every series at once.
        heads = (sizes[1:] <= line.horizons[:, None]).cumprod(axis=1).sum(axis=1)
        produced = np.minimum(sizes[heads], line.horizons)
        caches = line.open_caches(line.memories, produced < line.horizons, self._device)
        revin = line.each(lambda params: self._facts.ignores_level(params.options))
        work, places = line.work(caches, revin)
        (predicted,) = yield from self._launcher.run(work)

        firsts = places * predicted.shape[1] + starts_of(sizes)[heads]
        outputs = predicted.take(firsts[:, None] + np.arange(produced.max()), mode="clip")
        caches = line.extended(caches)
        return [
            _passed(cohort, members.start, outputs[members], produced[members], caches)
            for cohort, members in line
        ]


class _Network(Network):
    """From a `Lineup` to every head's points for each series, in the inputs' own units."""

    def __init__(self, facts: TimerFacts, checkpoint: Checkpoint) -> None:
        self._patch = facts.patch_points
        self._embed = checkpoint.float32_linear("model.embed_layer.emb")
        self._decoder = Decoder(checkpoint, facts, pre_norm=False)
        heads = [checkpoint[f"lm_heads.{n}.weight"] for n in range(len(facts.head_points))]
        self._heads = make_linear(torch.cat(heads))

    def forward(self, inputs: Inputs, work: Work) -> Forward:
        rows, raw, patches = (
            inputs["rows"],
            inputs["normalised"] == 0,
            cut_patches(inputs, self._patch),
        )
        count, level, squares = moments(patches, rows, len(raw))
        level = level.masked_fill_(raw, 0)[:, None]
        scale = (squares / (count - 1)).sqrt_().masked_fill_(raw, 1)[:, None]
        scaled = (patches - level[rows]) / scale.masked_fill(scale == 0, 1)[rows]
        final = yield from self._decoder.run(self._embed(scaled.float()), inputs, work)
        return [self._heads(final).double().mul_(scale).add_(level)]

    def blanks(self) -> Iterable[Work]:
        return blanks(self._patch, least_tokens=1)


def _passed(
    cohort: Cohort, first: int, outputs: Series, produced: Counts, caches: Mapping[int, Cache]
) -> Passed:
    wanted = np.arange(outputs.shape[1]) < produced[:, None]
    left, rest = np.array(cohort.inputs.horizons) - produced, None
    if len(going := np.flatnonzero(left)):
        fed = outputs[going][wanted[going]][None]
        inputs = Batch(cohort.inputs.params, fed, produced[going].tolist(), left[going].tolist())
        rest = Cohort(inputs, cohort.passes_done + 1, [caches[first + n] for n in going.tolist()])
    return Passed(outputs[wanted][None], produced.tolist(), rest)
