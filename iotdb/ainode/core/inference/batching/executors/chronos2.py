from __future__ import annotations

from collections.abc import Generator, Sequence

import numpy as np
import torch

from ...api import Series
from ...api.batch import Batch
from ...api.ragged import Counts, spans, starts_of
from ..models.chronos2 import Chronos2Facts
from .base import Cohort, Executor, Passed
from .checkpoint import Checkpoint, download
from .chronos2_encoder import Encoder
from .chronos2_rows import Encoding, Rows
from .patch_mlp import PatchMlp


class Chronos2(Executor):
    """Past one pass, a series goes on as several paths: one for each of a few quantiles."""

    def __init__(self, facts: Chronos2Facts, checkpoint: Checkpoint) -> None:
        own = checkpoint.config["chronos_config"]
        self._facts = facts
        self._checkpoint = checkpoint
        self._encoding = Encoding(
            own.get("time_encoding_scale") or own["context_length"], own.get("use_arcsinh", False)
        )
        self._embed = PatchMlp(checkpoint, "input_patch_embedding", "relu")
        self._register = checkpoint["shared.weight"][1:2]
        self._encoder = Encoder(checkpoint)
        self._head = PatchMlp(checkpoint, "output_patch_embedding", "relu")

    @torch.inference_mode()
    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[Passed]]:
        facts, upload = self._facts, self._checkpoint.upload
        rows = Rows([cohort.inputs for cohort in cohorts], facts, self._encoding)
        features, source, tokens = rows.lay_out()
        table = torch.cat([self._register, self._embed(upload(features))])
        final = yield from self._encoder.run(table[upload(source)], tokens)
        predicted = download(self._head(final)).reshape(len(final), -1, facts.patch_points)

        passed, end = [], 0
        for cohort in cohorts:
            batch = cohort.inputs
            own = slice(end, end := end + len(batch.values) * len(batch))
            columns = batch.ask.targets + batch.ask.covariates
            shape = len(facts.quantiles), len(batch.values) // columns, columns, -1
            by_path = rows.restore(predicted, own).reshape(shape).transpose(1, 2, 0, 3)
            if cohort.passes_done:
                quantiles = _merge_paths(by_path, facts.paths(batch.ask.options), facts.quantiles)
            else:
                (quantiles,) = by_path
            lengths = rows.outputs[own][: len(batch)] * facts.patch_points
            passed.append(self._passed(cohort, quantiles, lengths))
        return passed

    def _passed(self, cohort: Cohort, quantiles: Series, lengths: Counts) -> Passed:
        """`quantiles` is [columns, the model's levels, sum(lengths)]."""
        batch, levels = cohort.inputs, self._facts.quantiles
        produced = np.minimum(lengths, batch.horizons)
        wanted = quantiles[: batch.ask.targets, :, spans(starts_of(lengths), produced)]
        rows = wanted[:, [levels.index(0.5)]] if 0.5 in levels else wanted.mean(1, keepdims=True)
        if batch.ask.quantiles:
            rows = np.concatenate([rows, self._facts.quantiles_of(wanted, batch.ask.quantiles)], 1)
        rest = None
        if going := np.flatnonzero(produced < batch.horizons).tolist():
            bounds, each = batch.bounds(), np.split(quantiles, np.cumsum(lengths), axis=-1)
            extended = [self._extend(batch.cut(n, n + 1, bounds), each[n]) for n in going]
            rest = Cohort(Batch.join(extended), cohort.passes_done + 1)
        return Passed(rows.reshape(batch.ask.outputs, -1), produced.tolist(), rest)

    def _extend(self, one: Batch, quantiles: Series) -> Batch:
        """Each path's history, continued by its quantile or by a covariate's known values."""
        facts, ask, (columns, _, length) = self._facts, one.ask, quantiles.shape
        paths = [facts.quantiles.index(level) for level in facts.paths(ask.options)]
        continued, future = quantiles[:, paths].swapaxes(0, 1), one.future
        if future is not None:
            known, future = future[:, :length], future[:, length:]
            np.copyto(continued[:, ask.targets :], known, where=~np.isnan(known))
        history = one.values.reshape(-1, columns, one.points[0])
        history = np.broadcast_to(history, (len(paths), *history.shape[1:]))
        context = np.concatenate([history, continued], axis=-1)[..., -facts.context_points :]
        points = context.shape[-1]
        return Batch(ask, context.reshape(-1, points), [points], [one.horizons[0] - length], future)


def _merge_paths(values: Series, path_levels: Sequence[float], levels: Sequence[float]) -> Series:
    """[paths, columns, levels, points] -> the quantiles of all paths' weighted predictions."""
    weights = np.outer(_mass(path_levels), _mass(levels)).ravel()
    samples = values.transpose(1, 3, 0, 2).reshape(-1, len(weights))
    order = np.argsort(samples, axis=1)
    ranked = zip(
        np.cumsum(weights[order], axis=1), np.take_along_axis(samples, order, 1), strict=True
    )
    merged = [np.interp(levels, cumulative, ascending) for cumulative, ascending in ranked]
    return np.reshape(merged, (values.shape[1], -1, len(levels))).swapaxes(1, 2)


def _mass(levels: Sequence[float]) -> Series:
    """Each level stands for the probability between its two neighbours."""
    edges = np.array([0.0, *levels, 1.0])
    widths = edges[2:] - edges[:-2]
    return widths / widths.sum()
