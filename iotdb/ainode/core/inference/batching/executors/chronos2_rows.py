"""Chronos-2's input: every column of every series as one row, normalised and cut into tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...api import Series
from ...api.batch import Batch
from ...api.ragged import Counts, spans, starts_of
from ..models.chronos2 import Chronos2Facts
from .chronos2_encoder import Tokens

_SCALE_OF_A_CONSTANT = 1e-5


@dataclass(frozen=True)
class Encoding:
    """How a checkpoint wants its values and times."""

    time_scale: float
    arcsinh: bool


class Rows:
    """A batch's rows are ordered by path, then column, then series. The first pass has one path."""

    def __init__(self, batches: Sequence[Batch], facts: Chronos2Facts, encoding: Encoding) -> None:
        self._patch, self._encoding = facts.patch_points, encoding
        points, outputs, groups, next_group = [], [], [], 0
        for batch in batches:
            rows, columns = len(batch.values), batch.ask.targets + batch.ask.covariates
            wanted = -(-np.array(batch.horizons) // self._patch)
            points.append(np.tile(batch.points, rows))
            most = facts.most_output_patches(batch.ask.options)
            outputs.append(np.tile(np.minimum(wanted, most), rows))
            own = (np.arange(rows) // columns * len(batch))[:, None] + np.arange(len(batch))
            groups.append(next_group + own.ravel() if columns > 1 else np.full(own.size, -1))
            next_group += own.size
        self._points: Counts = np.concatenate(points)
        self._groups: Counts = np.concatenate(groups)
        """The rows of a group attend to one another. A lone column has -1."""
        self.outputs: Counts = np.concatenate(outputs)
        """The patches that each row predicts."""
        self._patches = -(-self._points // self._patch)
        self._context = self._context_features(np.concatenate([b.values.ravel() for b in batches]))
        self._informed, self._future = self._future_features(batches)

    def lay_out(self) -> tuple[Series, Counts, Tokens]:
        """Features to embed, each token's place among them, and where each token belongs.

        Place 0 is the register. Output tokens with no known future share their features.
        """
        widths = self._patches + 1 + self.outputs
        # Lone columns first, and equal lengths next to each other.
        order = np.lexsort((self.outputs, widths, self._groups >= 0))
        self.first_outputs = np.empty_like(order)
        self.first_outputs[order] = starts_of(self.outputs[order])
        row, position = order.repeat(widths[order]), spans(0, widths[order])
        past_register = position - self._patches[row]

        blank = self._output_features(np.arange(self.outputs.max()), np.nan)
        features = np.concatenate([blank, self._future, self._context])
        first_outputs = np.zeros_like(order)
        first_outputs[self._informed] = len(blank) + starts_of(self.outputs[self._informed])
        first_patches = 1 + len(blank) + len(self._future) + starts_of(self._patches)
        source = np.where(
            past_register < 0, first_patches[row] + position, first_outputs[row] + past_register
        )
        source[past_register == 0] = 0
        # A patch of gaps is dropped, and the others keep their positions.
        present = (past_register >= 0) | features[:, 2].any(axis=-1)[source - 1]
        row, position = row[present], position[present]
        groups = self._groups[row]
        tokens = Tokens(
            row_lengths=np.bincount(row)[order],
            row_outputs=self.outputs[order],
            positions=position,
            is_output=past_register[present] > 0,
            peers=np.where(groups < 0, -1, groups * widths.max() + position),
        )
        return features.reshape(len(features), -1), source[present], tokens

    def restore(self, predicted: Series, rows: slice) -> Series:
        """These rows' part of the head's [tokens, levels, patch], as [levels, points] in turn."""
        outputs = self.outputs[rows]
        values = predicted[spans(self.first_outputs[rows], outputs)]
        values = np.sinh(values) if self._encoding.arcsinh else values
        values *= self._scale[rows].repeat(outputs)[:, None, None]
        values += self._level[rows].repeat(outputs)[:, None, None]
        return values.swapaxes(0, 1).reshape(values.shape[1], -1)

    def _context_features(self, values: Series) -> Series:
        """[patches, (time, value, mask), patch]. Finds each row's level and scale on the way."""
        points, starts, seen = self._points, starts_of(self._points), ~np.isnan(values)
        counts = np.add.reduceat(seen, starts, dtype=np.int64)
        divisors = np.maximum(counts, 1)
        means = np.add.reduceat(np.where(seen, values, 0), starts) / divisors
        # A rounded mean would leave a constant with a spread, and the scaling would blow it up.
        lows = np.fmin.reduceat(values, starts)
        self._level = np.where(lows == np.fmax.reduceat(values, starts), lows, means)
        centred = np.where(seen, values - self._level.repeat(points), 0)
        self._scale = np.sqrt(np.add.reduceat(np.square(centred), starts) / divisors)
        self._scale[self._scale == 0] = _SCALE_OF_A_CONSTANT
        self._scale[counts == 0] = 1

        padded = self._patches * self._patch
        channels, places = np.zeros((3, padded.sum())), spans(np.cumsum(padded) - points, points)
        channels[0] = spans(-padded, padded) / self._encoding.time_scale
        channels[1, places] = self._squash(centred / self._scale.repeat(points))
        channels[2, places] = seen
        return channels.reshape(3, -1, self._patch).swapaxes(0, 1)

    def _future_features(self, batches: Sequence[Batch]) -> tuple[Counts, Series]:
        """The rows of covariates that come with a future, and their output tokens' features."""
        informed, futures, first = [np.empty(0, np.int64)], [np.empty(0)], 0
        for batch in batches:
            rows = np.arange(first, first := first + len(batch.values) * len(batch))
            if batch.future is None:
                continue
            ask, horizons = batch.ask, np.array(batch.horizons)
            by_path = rows.reshape(-1, ask.targets + ask.covariates, len(batch))[:, ask.targets :]
            room = self.outputs[rows[: len(batch)]] * self._patch
            known, future = (
                np.minimum(horizons, room),
                np.full((ask.covariates, room.sum()), np.nan),
            )
            places, sources = spans(starts_of(room), known), spans(starts_of(horizons), known)
            future[:, places] = batch.future[:, sources]
            informed.append(by_path.ravel())
            futures.append(np.tile(future.ravel(), len(by_path)))
        chosen, values = np.concatenate(informed), np.concatenate(futures).reshape(-1, self._patch)
        owners = chosen.repeat(self.outputs[chosen])[:, None]
        values = self._squash((values - self._level[owners]) / self._scale[owners])
        return chosen, self._output_features(spans(0, self.outputs[chosen]), values)

    def _output_features(self, numbers: Counts, values: Series | float) -> Series:
        features, known = np.empty((len(numbers), 3, self._patch)), ~np.isnan(values)
        times = numbers[:, None] * self._patch + np.arange(self._patch)
        features[:, 0] = times / self._encoding.time_scale
        features[:, 1] = np.where(known, values, 0)
        features[:, 2] = known
        return features

    def _squash(self, values: Series) -> Series:
        return np.arcsinh(values) if self._encoding.arcsinh else values
