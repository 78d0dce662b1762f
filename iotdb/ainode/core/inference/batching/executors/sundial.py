from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...api import Request, Series
from ..models.sundial import SundialFacts
from .base import Executor
from .checkpoint import Checkpoint, download
from .decoder import Cache, Decoder, Feed
from .patch_mlp import PatchMlp
from .sundial_sampler import Sampler

_EPSILON = 1e-5


@dataclass(frozen=True)
class _State:
    request: Request
    level: float
    scale: float
    to_feed: Series
    """Normalised."""
    generator_state: Tensor | None = None
    predicted: tuple[Series, ...] = ()
    cache: Cache = ()


class Sundial(Executor[_State]):
    """Answers with the mean of the samples, and feeds back their lower median."""

    def __init__(self, facts: SundialFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._checkpoint = facts, checkpoint
        self._embed = PatchMlp(checkpoint, "model.embed_layer", "silu")
        self._decoder = Decoder(checkpoint, facts, pre_norm=True)
        self._sampler = Sampler(checkpoint, facts)

    def begin(self, request: Request) -> _State:
        values, level, scale = request.series[0], 0.0, 1.0
        if self._facts.ignores_level(request.options):
            level, scale = values.mean(), values.std() + _EPSILON
        return _State(request, level, scale, (values - level) / scale)

    def answer(self, state: _State) -> Series:
        normalised = np.concatenate(state.predicted)[None, : state.request.horizon]
        return normalised * state.scale + state.level

    @torch.inference_mode()
    def run_pass(self, states: Sequence[_State]) -> Generator[float, None, list[_State]]:
        facts = self._facts
        patches = [self._cut(state.to_feed) for state in states]
        feeds = [
            Feed(len(cut), s.cache, (len(s.predicted) + 1) * facts.step_points < s.request.horizon)
            for cut, s in zip(patches, states, strict=True)
        ]
        tokens = self._embed(self._checkpoint.upload(np.concatenate(patches)))
        share = len(tokens) / (len(tokens) + sum(facts.sampler_work(s.request) for s in states))
        final, caches = yield from self._decoder.run(tokens, feeds, share)

        after = list(states)
        for count in {facts.samples(state.request) for state in states}:
            members = [n for n, s in enumerate(states) if facts.samples(s.request) == count]
            noise, generator_states = zip(*(self._draw(states[n]) for n in members), strict=True)
            sampled = yield from self._sampler.run(final[members], torch.stack(noise), share)
            for n, samples, saved in zip(members, download(sampled), generator_states, strict=True):
                after[n] = replace(
                    states[n],
                    to_feed=np.sort(samples, axis=0)[(count - 1) // 2],
                    generator_state=saved,
                    predicted=(*states[n].predicted, samples.mean(axis=0)),
                    cache=caches[n],
                )
        return after

    def _cut(self, values: Series) -> Series:
        """Each token is a patch of values followed by a mask of those that are real."""
        patch = self._facts.patch_points
        channels = np.zeros((2, self._facts.patches(len(values)) * patch))
        channels[0, -len(values) :] = values
        channels[1, -len(values) :] = 1
        return channels.reshape(2, -1, patch).swapaxes(0, 1).reshape(-1, 2 * patch)

    def _draw(self, state: _State) -> tuple[Tensor, Tensor]:
        """Always on the CPU, as the model's pipeline does, so that every device agrees."""
        generator = torch.Generator().manual_seed(state.request.seed)
        if state.generator_state is not None:
            generator.set_state(state.generator_state)
        shape = self._facts.samples(state.request), self._facts.step_points
        return torch.randn(shape, generator=generator), generator.get_state()
