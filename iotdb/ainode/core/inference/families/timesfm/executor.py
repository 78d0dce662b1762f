from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...api import Batch, Ragged, Series
from ...api.ragged import starts_of
from ...nn.cache import Cache
from ...nn.checkpoint import Checkpoint
from ...nn.decoder_inputs import DecoderInputs, dummy_inputs
from ...nn.executor import DecodeGroup, Executor, PassResult
from ...nn.launch import Array
from .facts import TimesFmFacts
from .network import Head, TimesFmNetwork
from .scaling import readable, running_scaled


class _Ends(NamedTuple):
    """What a head reads of each series, and of its negative."""

    states: Array
    """[2, series, width]"""
    scales: Series
    """[2, series]"""


class _State(NamedTuple):
    """What a series keeps between passes. Of each pair, the second is its negative's."""

    caches: tuple[Cache, Cache]
    statistics: Series
    """[(count, mean, deviation), 2]"""
    first: tuple[Array, ...]
    """Its `_Ends` after the input, from which the quantile head predicts every pass."""
    floor: float


class _Feed:
    """One group's series and then their negatives, as the sequences that the network reads."""

    def __init__(self, group: DecodeGroup, facts: TimesFmFacts) -> None:
        batch = group.inputs
        states = group.states
        patch = facts.patch_points
        self.group = group
        self.params = batch.params
        self.horizons = np.array(batch.horizons)
        self.first: _Ends | None = None
        if states:
            points = np.array(2 * batch.points)
            before = np.stack([state.statistics for state in states], axis=2).reshape(3, -1)
            scaled, after = running_scaled(batch.values.ravel(), points, before, patch)
            self.floors = np.array([state.floor for state in states])
            self.first = _Ends(
                *(np.stack([state.first[n] for state in states], 1) for n in range(2))
            )
        else:
            batch = readable(batch, facts)
            values, points = batch.values[0], np.array(batch.points)
            scaled, after = running_scaled(values, points, None, patch)
            scaled = np.concatenate([scaled, -scaled])
            after = np.concatenate([after, after * [[1], [-1], [1]]], axis=1)
            self.floors = np.where(np.minimum.reduceat(values, starts_of(points)) >= 0, 0, -np.inf)
        self.statistics = after.reshape(3, 2, -1)
        doubled = Batch.from_arrays(
            batch.params, scaled[None], 2 * batch.points, 2 * batch.horizons
        )
        caches = [state.caches[side] for side in range(2) for state in states]
        self.sequences = replace(group, inputs=doubled, states=caches)

    def unfinished(
        self, medians: Series, first: _Ends, caches: Mapping[int, Cache], start: int
    ) -> DecodeGroup | None:
        """Those that go on, from medians of [2, series, points]. Its caches count from `start`."""
        _, count, step = medians.shape
        if not (going := np.flatnonzero(self.horizons > step).tolist()):
            return None
        left = (self.horizons[going] - step).tolist()
        fed = Batch.from_arrays(
            self.params, medians[:, going].reshape(2, -1), [step] * len(going), left
        )
        states = [
            _State(
                (caches[start + n], caches[start + count + n]),
                self.statistics[:, :, n].copy(),
                tuple(array[:, n].copy() for array in first),
                self.floors[n],
            )
            for n in going
        ]
        return self.group.advanced(fed, states)


class TimesFm(Executor):
    """A series and its negative each go on from their own medians. The answer is their average."""

    def __init__(self, facts: TimesFmFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._device = facts, checkpoint.device
        dummies = dummy_inputs(facts.patch_points, least_tokens=1)
        self._launcher = checkpoint.launcher(TimesFmNetwork(facts, checkpoint), dummies)
        self._near, self._far = (
            Head(checkpoint, facts, kind, slice(None)) for kind in ("quantiles", "point")
        )

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        feeds = [_Feed(group, self._facts) for group in groups]
        layout = DecoderInputs([feed.sequences for feed in feeds], self._facts)
        continues = layout.horizons > self._facts.step_points
        caches = layout.open_caches(layout.states, continues, self._device)
        work, places = layout.work(caches, np.zeros(len(continues)))
        medians, states = yield from self._launcher.run(work)
        caches, results = layout.extended(caches), []
        for feed, (_, members) in zip(feeds, layout, strict=True):
            rows, (_, levels, scales) = places[members].reshape(2, -1), feed.statistics
            unscaled = medians[rows] * scales[..., None] + levels[..., None]
            last = _Ends(states[rows], scales)
            first = feed.first or last
            outputs = self._outputs(feed, unscaled, first, last).swapaxes(0, 1)
            produced = np.minimum(feed.horizons, self._facts.step_points)
            unfinished = feed.unfinished(unscaled, first, caches, members.start)
            results.append(PassResult(Ragged.from_padded(outputs, produced), unfinished))
        return results

    def _outputs(self, feed: _Feed, medians: Series, first: _Ends, last: _Ends) -> Series:
        """[series, the point forecast and its quantiles, points]"""
        facts, done, levels = self._facts, feed.group.passes_done, feed.params.quantiles
        point, floors = (medians[0] - medians[1])[:, None] / 2, feed.floors[:, None, None]
        if not levels:
            return np.maximum(point, floors)
        near = feed.horizons + done * facts.step_points <= facts.band_points
        bands = np.empty((len(near), len(facts.quantiles), facts.step_points))
        for members, head, nth, ends in (
            (near, self._near, done, first),
            (~near, self._far, 0, last),
        ):
            if members.any():
                bands[members] = self._bands(head, nth, *(array[:, members] for array in ends))
        return facts.outputs_of(np.maximum(point + bands, floors), levels)

    def _bands(self, head: Head, nth_pass: int, states: Array, scales: Series) -> Series:
        """[series, levels, points]: how far each quantile lies from the median. None cross."""
        levels = head(torch.from_numpy(states).to(self._device).flatten(0, 1), nth_pass)
        levels = levels.unflatten(0, (2, -1)).double()
        middle = len(self._facts.quantiles) // 2
        spread = (levels - levels[:, :, middle, None]) * levels.new_tensor(scales)[..., None, None]
        bands = (spread[0] - spread[1].flip(1)) / 2
        below = bands[:, : middle + 1].flip(1).cummin(1).values.flip(1)
        return torch.cat([below[:, :-1], bands[:, middle:].cummax(1).values], dim=1).cpu().numpy()
