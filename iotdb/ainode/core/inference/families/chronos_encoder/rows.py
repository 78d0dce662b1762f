"""The encoder's input: every column of every series as one row, and where its tokens lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.batch import Batch
from ...api.ragged import Counts, spans, starts_of
from ...nn.launch import Array, Work, zeros
from ...nn.patches import TOKEN_ARRAYS, TOKEN_BUCKETS, with_registers, without_gaps
from .facts import EncoderFacts

_PEER_ARRAYS = "order", "places", "sizes", "peer_counts"
# A recorded graph has room for one row for every few tokens, and for at least this many outputs.
_TOKENS_PER_GRAPH_ROW = 4
_MIN_GRAPH_OUTPUTS = 24


class Variant(NamedTuple):
    """What decides which operations a pass runs, beyond the shapes of its arrays."""

    univariate: tuple[int, int] | None = None
    """How many tokens and output tokens belong to one-column series, or None if all of them do."""
    median_only: bool = False


class Rows:
    """Lays out the series of one pass as the network's flat arrays.

    A batch's rows are ordered by path, then column, then series. The first pass has one path. The
    tokens of a series' columns at one time are peers: they attend to one another.

    The arrays are those of `with_registers`, and three more. `lengths` and `outputs` count each
    row's tokens and output tokens, and `kept` holds the indices of the output tokens.
    """

    def __init__(self, batches: Sequence[Batch], facts: EncoderFacts) -> None:
        self._batches = batches
        self._patch = facts.patch_points
        points = []
        outputs = []
        groups = []
        next_group = 0
        for batch in batches:
            rows = len(batch.values)
            columns = batch.params.columns
            wanted_patches = -(-np.array(batch.horizons) // self._patch)
            patch_limit = facts.output_patch_limit(batch.params.options)
            points.append(np.tile(batch.points, rows))
            outputs.append(np.tile(np.minimum(wanted_patches, patch_limit), rows))
            # One path of one series is a group, and each of its columns gets the group's number.
            paths = np.arange(rows) // columns
            group_numbers = ((paths * len(batch))[:, None] + np.arange(len(batch))).ravel()
            if columns > 1:
                groups.append(next_group + group_numbers)
            else:
                groups.append(np.full(len(group_numbers), -1))
            next_group += len(group_numbers)
        self._points: Counts = np.concatenate(points)
        self._groups: Counts = np.concatenate(groups)
        """Each row's group, whose rows attend to one another. A one-column series has -1."""
        self.outputs: Counts = np.concatenate(outputs)
        """The patches that each row predicts."""
        patches = -(-self._points // self._patch)
        # One-column series come first. Neighbours of equal length share an attention call.
        self._order = np.lexsort((self.outputs, patches + self.outputs, self._groups >= 0))
        self.first_outputs = np.empty_like(self._order)
        """Where each row's first patch stands among the network's outputs."""
        self.first_outputs[self._order] = starts_of(self.outputs[self._order])

    def work(self) -> Work:
        """Return the arrays for one call of the network."""
        order = self._order
        future_rows, futures = self._futures()
        parts = [*(batch.values.ravel() for batch in self._batches), *futures]
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        tokens = self._tokens(future_rows, values)
        kept = np.flatnonzero(tokens["offsets"] > 0)
        arrays = tokens | {"values": values, "kept": kept, "outputs": self.outputs[order]}
        arrays["lengths"] = np.bincount(tokens["rows"])
        if self._groups.max() < 0:
            return Work(arrays, len(kept), Variant())
        groups = self._groups[order][tokens["rows"]]
        # The columns of a series are equally long, so an offset means the same time in each.
        times = tokens["offsets"] - tokens["offsets"].min()
        peers = np.where(groups < 0, -1, groups * (times.max() + 1) + times)
        arrays |= _peer_arrays("", peers) | _peer_arrays("kept_", peers[kept])
        univariate = int((peers < 0).sum()), int((peers[kept] < 0).sum())
        return Work(arrays, len(kept), Variant(univariate))

    def _tokens(self, future_rows: Counts, values: Series) -> dict[str, Array]:
        """Return the tokens' arrays. The output tokens of `future_rows` read their known future."""
        order = self._order
        patch = self._patch
        tokens = with_registers(self._points, order, self.outputs, patch)
        if len(future_rows):
            first_outputs = np.empty_like(order)
            first_outputs[order] = np.flatnonzero(tokens["offsets"] == 0) + 1
            future_tokens = spans(first_outputs[future_rows], self.outputs[future_rows])
            tokens["ends"][future_tokens] = self._points.sum() + patch * np.arange(
                1, len(future_tokens) + 1
            )
            tokens["counts"][future_tokens] = patch
        return without_gaps(tokens, values)

    def _futures(self) -> tuple[Counts, list[Series]]:
        """Return the rows of the covariates that have a future, and its values in whole patches."""
        future_rows = [np.empty(0, np.int64)]
        futures = []
        end = 0
        for batch in self._batches:
            start = end
            end += len(batch.values) * len(batch)
            if batch.future_values is None:
                continue
            rows = np.arange(start, end)
            params = batch.params
            horizons = np.array(batch.horizons)
            by_path = rows.reshape(-1, params.columns, len(batch))[:, params.targets :]
            padded_lengths = self.outputs[rows[: len(batch)]] * self._patch
            known_lengths = np.minimum(horizons, padded_lengths)
            future = np.full((params.covariates, padded_lengths.sum()), np.nan)
            destinations = spans(starts_of(padded_lengths), known_lengths)
            sources = spans(starts_of(horizons), known_lengths)
            future[:, destinations] = batch.future_values[:, sources]
            future_rows.append(by_path.ravel())
            futures.append(np.tile(future.ravel(), len(by_path)))
        return np.concatenate(future_rows), futures


def _peer_arrays(prefix: str, peers: Counts) -> dict[str, Array]:
    """Return the arrays for the attention across columns.

    Tokens with the same number in `peers` attend to one another, and those with -1 are left out.

    - `order` sorts the tokens so that each set of peers lies together, the smallest sets first.
    - `places` undoes that order.
    - `sizes` is the size of each set, in that order.
    - `peer_counts` is the size of each token's set, in that order.
    """
    _, group, sizes = np.unique(peers[peers >= 0], return_inverse=True, return_counts=True)
    order = np.lexsort((group, sizes[group]))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    arrays = order, places, np.sort(sizes), sizes[group[order]]
    return {prefix + name: array for name, array in zip(_PEER_ARRAYS, arrays, strict=True)}


def dummy_inputs(patch: int) -> Iterator[Work]:
    """Yield inputs in the shapes for which a GPU records graphs.

    One graph serves series of one column, and another serves series of several. A pass with both
    kinds has no graph.
    """
    for size in TOKEN_BUCKETS:
        rows = size // _TOKENS_PER_GRAPH_ROW
        outputs = max(rows, _MIN_GRAPH_OUTPUTS)
        lengths = dict.fromkeys((*TOKEN_ARRAYS, "offsets"), size)
        lengths |= {"lengths": rows, "outputs": rows, "kept": outputs}
        yield Work(zeros(lengths, values=size * patch), variant=Variant())
        for prefix, tokens in ("", size), ("kept_", outputs):
            lengths |= {prefix + name: tokens for name in _PEER_ARRAYS}
        yield Work(zeros(lengths, values=size * patch), variant=Variant(univariate=(0, 0)))
