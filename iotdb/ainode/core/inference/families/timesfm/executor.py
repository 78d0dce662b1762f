"""TimesFM's executor, for the `packed` strategy.

Each series runs as two sequences: itself and its negative. So an axis of length 2 has the series
first, and its negative second.
"""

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
from .scaling import prepare_history, scale_by_running_statistics


class _HeadInputs(NamedTuple):
    """What a head reads of each sequence."""

    states: Array
    """The last states, [2, series, width]."""
    scales: Series
    """The standard deviations, [2, series]."""


class _State(NamedTuple):
    """What a series keeps between passes."""

    caches: tuple[Cache, Cache]
    statistics: Series
    """The running statistics, [(count, mean, deviation), 2]."""
    first_pass: _HeadInputs
    """From the first pass, without the series' axis. The quantile head reads them in every pass."""
    floor: float
    """The lowest value that may be forecast: 0 if the input has no negative one, or else -inf."""


class _MirroredGroup:
    """One group's scaled series and then their negatives: the sequences that the network reads."""

    def __init__(self, group: DecodeGroup, facts: TimesFmFacts) -> None:
        batch = group.inputs
        states = group.states
        patch = facts.patch_points
        self.group = group
        self.params = batch.params
        self.horizons = np.array(batch.horizons)
        self.first_pass: _HeadInputs | None = None
        if states:
            # After the first pass, the batch has a second row of values, for the negatives.
            points = np.array(2 * batch.points)
            earlier = np.stack([state.statistics for state in states], axis=2).reshape(3, -1)
            values = batch.values.ravel()
            scaled, statistics = scale_by_running_statistics(values, points, earlier, patch)
            self.floors = np.array([state.floor for state in states])
            self.first_pass = _HeadInputs(
                np.stack([state.first_pass.states for state in states], axis=1),
                np.stack([state.first_pass.scales for state in states], axis=1),
            )
        else:
            batch = prepare_history(batch, facts)
            values = batch.values[0]
            points = np.array(batch.points)
            scaled, statistics = scale_by_running_statistics(values, points, None, patch)
            # A negative has the same count and deviation, and the opposite mean.
            scaled = np.concatenate([scaled, -scaled])
            statistics = np.concatenate([statistics, statistics * [[1], [-1], [1]]], axis=1)
            lowest = np.minimum.reduceat(values, starts_of(points))
            self.floors = np.where(lowest >= 0, 0, -np.inf)
        self.statistics = statistics.reshape(3, 2, -1)
        # The points and the horizons are not arrays, so multiplying repeats them.
        doubled = Batch.from_arrays(
            batch.params, scaled[None], 2 * batch.points, 2 * batch.horizons
        )
        caches = [state.caches[0] for state in states] + [state.caches[1] for state in states]
        self.sequences = replace(group, inputs=doubled, states=caches)

    def next_group(
        self, medians: Series, first_pass: _HeadInputs, caches: Mapping[int, Cache], start: int
    ) -> DecodeGroup | None:
        """Return the series that need another pass, which reads their medians.

        `medians` is [2, series, points]. In `caches`, the sequences are numbered from `start`.
        """
        _, count, step = medians.shape
        continuing = np.flatnonzero(self.horizons > step).tolist()
        if not continuing:
            return None
        steps_left = (self.horizons[continuing] - step).tolist()
        next_values = medians[:, continuing].reshape(2, -1)
        inputs = Batch.from_arrays(self.params, next_values, [step] * len(continuing), steps_left)
        states = [
            _State(
                (caches[start + index], caches[start + count + index]),
                self.statistics[:, :, index].copy(),
                _HeadInputs(first_pass.states[:, index].copy(), first_pass.scales[:, index].copy()),
                self.floors[index],
            )
            for index in continuing
        ]
        return self.group.advanced(inputs, states)


class TimesFm(Executor):
    """Runs one pass for many series, and averages each one's forecast with its negative's.

    A series and its negative each continue from their own medians, not from that average.
    """

    def __init__(self, facts: TimesFmFacts, checkpoint: Checkpoint) -> None:
        self._facts = facts
        self._device = checkpoint.device
        dummies = dummy_inputs(facts.patch_points, least_tokens=1)
        self._launcher = checkpoint.launcher(TimesFmNetwork(facts, checkpoint), dummies)
        all_levels = slice(None)
        self._quantile_head = Head(checkpoint, facts, "quantiles", all_levels)
        self._point_head = Head(checkpoint, facts, "point", all_levels)

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        mirrored_groups = [_MirroredGroup(group, self._facts) for group in groups]
        layout = DecoderInputs([mirrored.sequences for mirrored in mirrored_groups], self._facts)
        continues = layout.horizons > self._facts.pass_points
        caches = layout.open_caches(layout.states, continues, self._device)
        # The values are scaled already, so the network normalises none of them.
        work, result_rows = layout.work(caches, np.zeros(len(continues)))
        scaled_medians, last_states = yield from self._launcher.run(work)
        caches = layout.caches_after_pass(caches)

        results = []
        for mirrored, (_, members) in zip(mirrored_groups, layout, strict=True):
            rows = result_rows[members].reshape(2, -1)
            _, means, scales = mirrored.statistics
            medians = scaled_medians[rows] * scales[..., None] + means[..., None]
            this_pass = _HeadInputs(last_states[rows], scales)
            first_pass = mirrored.first_pass or this_pass
            outputs = self._outputs(mirrored, medians, first_pass, this_pass).swapaxes(0, 1)
            produced = np.minimum(mirrored.horizons, self._facts.pass_points)
            unfinished = mirrored.next_group(medians, first_pass, caches, members.start)
            results.append(PassResult(Ragged.from_padded(outputs, produced), unfinished))
        return results

    def _outputs(
        self,
        mirrored: _MirroredGroup,
        medians: Series,
        first_pass: _HeadInputs,
        this_pass: _HeadInputs,
    ) -> Series:
        """Return [series, the point forecast and then the quantiles asked for, points]."""
        facts = self._facts
        levels = mirrored.params.quantiles
        point = (medians[0] - medians[1])[:, None] / 2
        floors = mirrored.floors[:, None, None]
        if not levels:
            return np.maximum(point, floors)
        # The quantile head serves a series only if it reaches the end of that series' horizon.
        passes_done = mirrored.group.passes_done
        in_reach = mirrored.horizons + passes_done * facts.pass_points <= facts.band_points
        bands = np.empty((len(in_reach), len(facts.quantiles), facts.pass_points))
        for selected, head, pass_index, (states, scales) in (
            (in_reach, self._quantile_head, passes_done, first_pass),
            (~in_reach, self._point_head, 0, this_pass),
        ):
            if selected.any():
                bands[selected] = self._bands(
                    head, pass_index, states[:, selected], scales[:, selected]
                )
        return facts.outputs_of(np.maximum(point + bands, floors), levels)

    def _bands(self, head: Head, pass_index: int, states: Array, scales: Series) -> Series:
        """Return how far each quantile lies from the median, as [series, levels, points]."""
        quantiles = head(torch.from_numpy(states).to(self._device).flatten(0, 1), pass_index)
        quantiles = quantiles.unflatten(0, (2, -1)).double()
        middle = len(self._facts.quantiles) // 2
        from_median = quantiles - quantiles[:, :, middle, None]
        from_median = from_median * quantiles.new_tensor(scales)[..., None, None]
        # The negative's lowest level is the series' highest.
        bands = (from_median[0] - from_median[1].flip(1)) / 2
        # Going outward from the median, no quantile may cross the one before it.
        below = bands[:, : middle + 1].flip(1).cummin(1).values.flip(1)
        above = bands[:, middle:].cummax(1).values
        return torch.cat([below[:, :-1], above], dim=1).cpu().numpy()
