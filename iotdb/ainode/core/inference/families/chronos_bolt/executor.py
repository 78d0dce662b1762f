"""Chronos-Bolt's executor, for the `packed` strategy."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch

from ...api import Batch, Ragged, Series
from ...api.ragged import Counts, consecutive_ranges
from ...nn.checkpoint import Checkpoint
from ...nn.executor import DecodeGroup, Executor, PassResult
from ...nn.launch import Work, zeros
from ...nn.patches import TOKEN_ARRAYS, TOKEN_BUCKETS, with_registers, without_gaps
from .facts import BoltFacts
from .network import BoltNetwork

# A recorded graph has room for one row for every few tokens.
_TOKENS_PER_GRAPH_ROW = 4


class ChronosBolt(Executor):
    """Runs one pass for many series, and prepares the paths of those that need another.

    A batch's values are [paths, the points of all its series]. The first pass has one path, and
    later ones have one for each of the model's levels.
    """

    def __init__(self, facts: BoltFacts, checkpoint: Checkpoint) -> None:
        self._facts = facts
        self._device = checkpoint.device
        network = BoltNetwork(facts, checkpoint)
        self._launcher = checkpoint.launcher(network, _dummy_inputs(facts.patch_points))

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        work, result_rows = _lay_out([group.inputs for group in groups], self._facts.patch_points)
        (predicted,) = yield from self._launcher.run(work)
        results = []
        row_counts = [len(group.inputs.values) * len(group) for group in groups]
        for group, (start, stop) in zip(groups, consecutive_ranges(row_counts), strict=True):
            rows_by_series = result_rows[start:stop].reshape(-1, len(group)).T
            by_path = predicted[rows_by_series]
            quantiles = self._merge_paths(by_path) if group.passes_done else by_path[:, 0]
            results.append(self._build_result(group, quantiles))
        return results

    def _merge_paths(self, by_path: Series) -> Series:
        """Reduce [series, paths, levels, points] to [series, levels, points].

        The result holds the quantiles of all the paths' predictions taken together.
        """
        pooled = torch.from_numpy(by_path).to(self._device).flatten(1, 2)
        merged = pooled.quantile(pooled.new_tensor(self._facts.quantiles), dim=1)
        return merged.transpose(0, 1).cpu().numpy()

    def _build_result(self, group: DecodeGroup, quantiles: Series) -> PassResult:
        """Return the group's new points and its next inputs, from [series, levels, points]."""
        batch = group.inputs
        step = self._facts.pass_points
        horizons = np.array(batch.horizons)
        outputs = self._facts.outputs_of(quantiles, batch.params.quantiles).swapaxes(0, 1)
        unfinished = None
        continuing = np.flatnonzero(horizons > step)
        if len(continuing):
            unfinished = group.advanced(self._extend(batch, continuing, quantiles))
        return PassResult(Ragged.from_padded(outputs, np.minimum(horizons, step)), unfinished)

    def _extend(self, batch: Batch, continuing: Counts, quantiles: Series) -> Batch:
        """Continue each path of these series by its quantile, and cut it to the model's context."""
        _, paths, step = quantiles.shape
        values_by_path = np.broadcast_to(batch.values, (paths, batch.values.shape[1]))
        history = Ragged(values_by_path, batch.history.offsets)
        contexts = []
        for index in continuing.tolist():
            context = np.concatenate([history[index], quantiles[index]], axis=1)
            contexts.append(Ragged.single(context[:, -self._facts.context_points :]))
        steps_left = np.array(batch.horizons)[continuing] - step
        return Batch(batch.params, Ragged.concat(contexts), Ragged.without_rows(steps_left))


def _lay_out(batches: Sequence[Batch], patch: int) -> tuple[Work, Counts]:
    """Return the network's arrays, and the row of its result that answers each input row.

    The input rows are ordered by batch, then path, then series.
    """
    values = np.concatenate([batch.values.ravel() for batch in batches])
    points = np.concatenate([np.tile(batch.points, len(batch.values)) for batch in batches])
    # Neighbours of equal length share an attention call.
    order = np.argsort(points, kind="stable")
    no_output_tokens = np.zeros_like(points)
    tokens = with_registers(points, order, no_output_tokens, patch)
    tokens = without_gaps(tokens, values)
    del tokens["offsets"]
    arrays = tokens | {"lengths": np.bincount(tokens["rows"]), "values": values}
    return Work(arrays, len(order)), np.argsort(order)


def _dummy_inputs(patch: int) -> Iterator[Work]:
    """Yield inputs in the shapes for which a GPU records graphs."""
    for size in TOKEN_BUCKETS:
        lengths = dict.fromkeys(TOKEN_ARRAYS, size) | {"lengths": size // _TOKENS_PER_GRAPH_ROW}
        yield Work(zeros(lengths, values=size * patch))
