from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch

from ...api import Batch, Ragged, Series
from ...api.ragged import Counts, consecutive
from ...nn.checkpoint import Checkpoint
from ...nn.executor import DecodeGroup, Executor, PassResult
from ...nn.launch import Work, zeros
from ...nn.patches import TOKEN_ARRAYS, TOKEN_BUCKETS, with_registers, without_gaps
from .facts import BoltFacts
from .network import BoltNetwork


class ChronosBolt(Executor):
    """Past one pass, a batch has a row of values for each quantile: the path that it continues."""

    def __init__(self, facts: BoltFacts, checkpoint: Checkpoint) -> None:
        self._facts, self._device = facts, checkpoint.device
        dummies = _dummy_inputs(facts.patch_points)
        self._launcher = checkpoint.launcher(BoltNetwork(facts, checkpoint), dummies)

    @torch.inference_mode()
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        work, places = _work([group.inputs for group in groups], self._facts.patch_points)
        (predicted,) = yield from self._launcher.run(work)
        results = []
        row_counts = [len(group.inputs.values) * len(group) for group in groups]
        for group, (start, stop) in zip(groups, consecutive(row_counts), strict=True):
            by_path = predicted[places[start:stop].reshape(-1, len(group)).T]
            quantiles = self._merged(by_path) if group.passes_done else by_path[:, 0]
            results.append(self._result(group, quantiles))
        return results

    def _merged(self, by_path: Series) -> Series:
        """[series, paths, levels, points] -> the quantiles of all paths' predictions."""
        pooled = torch.from_numpy(by_path).to(self._device).flatten(1, 2)
        merged = pooled.quantile(pooled.new_tensor(self._facts.quantiles), dim=1)
        return merged.transpose(0, 1).cpu().numpy()

    def _result(self, group: DecodeGroup, quantiles: Series) -> PassResult:
        batch = group.inputs
        step = self._facts.step_points
        horizons = np.array(batch.horizons)
        outputs = self._facts.outputs_of(quantiles, batch.params.quantiles).swapaxes(0, 1)
        unfinished = None
        if len(going := np.flatnonzero(horizons > step)):
            unfinished = group.advanced(self._extended(batch, going, quantiles))
        return PassResult(Ragged.from_padded(outputs, np.minimum(horizons, step)), unfinished)

    def _extended(self, batch: Batch, going: Counts, quantiles: Series) -> Batch:
        """Each path's history, continued by its quantile and cut to the model's context."""
        _, paths, step = quantiles.shape
        for_all_paths = np.broadcast_to(batch.values, (paths, batch.values.shape[1]))
        history = Ragged(for_all_paths, batch.history.offsets)
        contexts = []
        for index in going.tolist():
            context = np.concatenate([history[index], quantiles[index]], axis=1)
            contexts.append(Ragged.single(context[:, -self._facts.context_points :]))
        left = np.array(batch.horizons)[going] - step
        return Batch(batch.params, Ragged.concat(contexts), Ragged.without_rows(left))


def _work(batches: Sequence[Batch], patch: int) -> tuple[Work, Counts]:
    """And the row of each path's result. A batch's paths lie one after the other."""
    values = np.concatenate([batch.values.ravel() for batch in batches])
    points = np.concatenate([np.tile(batch.points, len(batch.values)) for batch in batches])
    # Equal lengths next to each other share an attention call.
    order = np.argsort(points, kind="stable")
    tokens = without_gaps(with_registers(points, order, np.zeros_like(points), patch), values)
    del tokens["offsets"]
    arrays = tokens | {"lengths": np.bincount(tokens["rows"]), "values": values}
    return Work(arrays, len(order)), np.argsort(order)


def _dummy_inputs(patch: int) -> Iterator[Work]:
    for size in TOKEN_BUCKETS:
        room = dict.fromkeys(TOKEN_ARRAYS, size) | {"lengths": size // 4}
        yield Work(zeros(room, values=size * patch))
