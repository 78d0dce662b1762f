from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...api import Request, Series
from ..models.timer_xl import TimerFacts
from .base import Executor
from .checkpoint import Checkpoint, download
from .decoder import Cache, Decoder, Feed


@dataclass(frozen=True)
class _State:
    request: Request
    remaining_points: int
    predicted: tuple[Series, ...] = ()
    cache: Cache = ()

    @property
    def to_feed(self) -> Series:
        return self.predicted[-1] if self.predicted else self.request.series[0]


class TimerXl(Executor[_State]):
    """Each pass normalises only the points it feeds, while cached keys keep their old scaling.

    That is the model's own rule, and the reason why a request cannot be recomputed from its
    extended series.
    """

    def __init__(self, facts: TimerFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._checkpoint = facts, checkpoint
        self._embed = checkpoint.linear("model.embed_layer.emb")
        self._decoder = Decoder(checkpoint, facts, pre_norm=False)
        self._heads = [checkpoint.linear(f"lm_heads.{n}") for n in range(len(facts.head_points))]

    def begin(self, request: Request) -> _State:
        return _State(request, request.horizon)

    def answer(self, state: _State) -> Series:
        return np.concatenate(state.predicted)[None, : state.request.horizon]

    @torch.inference_mode()
    def run_pass(self, states: Sequence[_State]) -> Generator[float, None, list[_State]]:
        facts = self._facts
        inputs, statistics = zip(*map(self._normalise, states), strict=True)
        heads = [facts.head_for(state.remaining_points) for state in states]
        remaining = [
            state.remaining_points - facts.head_points[head]
            for state, head in zip(states, heads, strict=True)
        ]
        feeds = [
            Feed(facts.patches(len(values)), state.cache, continues=left > 0)
            for values, state, left in zip(inputs, states, remaining, strict=True)
        ]
        patches = self._checkpoint.upload(np.concatenate(inputs).reshape(-1, facts.patch_points))
        final, caches = yield from self._decoder.run(self._embed(patches), feeds)
        outputs = {head: download(self._heads[head](final)) for head in set(heads)}
        after = []
        for n, (state, (level, scale)) in enumerate(zip(states, statistics, strict=True)):
            predicted = (*state.predicted, outputs[heads[n]][n] * scale + level)
            after.append(_State(state.request, remaining[n], predicted, caches[n]))
        return after

    def _normalise(self, state: _State) -> tuple[Series, tuple[float, float]]:
        values = state.to_feed
        if not self._facts.ignores_level(state.request.options):
            return values, (0.0, 1.0)
        level = values.sum() / len(values)
        centred = values - level
        scale = (np.square(centred).sum() / (len(values) - 1)) ** 0.5
        return centred / (scale or 1.0), (level, scale)
