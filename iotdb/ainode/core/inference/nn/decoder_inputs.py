"""A causal decoder's input: where the tokens and caches of a pass's one-column series lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ..api.batch import Params
from ..api.ragged import Counts, spans, starts_of
from .cache import Cache
from .executor import DecodeGroup
from .facts import PackableFacts
from .launch import Array, Work, zeros
from .patches import TOKEN_ARRAYS, TOKEN_BUCKETS

_SERIES_ARRAYS = "lengths", "cached", "addresses", "normalised"


class DecoderInputs:
    def __init__(self, groups: Sequence[DecodeGroup], facts: PackableFacts) -> None:
        self._groups = groups
        self._facts = facts
        batches = [group.inputs for group in groups]
        self._counts = [len(batch) for batch in batches]
        self._values = np.concatenate([batch.values[0] for batch in batches])
        self._points: Counts = np.concatenate([batch.points for batch in batches])
        self.horizons: Counts = np.concatenate([batch.horizons for batch in batches])
        self.tokens: Counts = -(-self._points // facts.patch_points)
        self.states = {
            members.start + index: state
            for group, members in self
            for index, state in enumerate(group.states)
        }

    def __iter__(self) -> Iterator[tuple[DecodeGroup, slice]]:
        """Each group, and where its series stand."""
        for group, end in zip(self._groups, accumulate(self._counts), strict=True):
            yield group, slice(end - len(group), end)

    def per_series(self, read: Callable[[Params], Any]) -> npt.NDArray[Any]:
        """A property of the parameters, for each series."""
        return np.repeat([read(group.inputs.params) for group in self._groups], self._counts)

    def open_caches(
        self, caches: Mapping[int, Cache], continues: Array, device: torch.device
    ) -> dict[int, Cache]:
        """These, and an empty one for each new series that will need another pass."""
        facts, opened = self._facts, dict(caches)
        shape = facts.layers, 2 * facts.heads, facts.width // facts.heads
        room = (self.tokens + self.horizons // facts.patch_points).tolist()
        for series in np.flatnonzero(continues).tolist():
            if series not in opened:
                opened[series] = Cache(torch.empty(room[series], *shape, device=device), 0)
        return opened

    def extended(self, caches: Mapping[int, Cache]) -> dict[int, Cache]:
        """As they are after this pass."""
        tokens = self.tokens.tolist()
        return {n: Cache(cache.slots, cache.tokens + tokens[n]) for n, cache in caches.items()}

    def work(self, caches: Mapping[int, Cache], normalised: Array) -> tuple[Work, Counts]:
        """And the row of each series' results."""
        patch, holders = self._facts.patch_points, list(caches)
        cached, addresses = np.zeros((2, len(self.tokens)), np.int64)
        cached[holders] = [cache.tokens for cache in caches.values()]
        addresses[holders] = [cache.slots.data_ptr() for cache in caches.values()]
        # Equal lengths next to each other share an attention call.
        order = np.lexsort((cached, self.tokens))
        places, lengths, cached = np.argsort(order), self.tokens[order], cached[order]

        ends = np.cumsum(self._points)[order].repeat(lengths) + patch * spans(1 - lengths, lengths)
        counts = np.full(len(ends), patch)
        counts[starts_of(lengths)] = self._points[order] - (lengths - 1) * patch
        by_token = ends, counts, np.arange(len(order)).repeat(lengths), spans(cached, lengths)
        by_series = lengths, cached, addresses[order], normalised[order].astype(np.int64)
        arrays = dict(zip(TOKEN_ARRAYS + _SERIES_ARRAYS, by_token + by_series, strict=True))
        slots = dict(zip(places[holders].tolist(), (c.slots for c in caches.values()), strict=True))
        return Work(arrays | {"values": self._values}, len(order), slots=slots), places


def dummy_inputs(patch: int, least_tokens: int) -> Iterator[Work]:
    """For series that each feed at least so many tokens."""
    for size in TOKEN_BUCKETS:
        room = dict.fromkeys(TOKEN_ARRAYS, size)
        room |= dict.fromkeys(_SERIES_ARRAYS, size // least_tokens)
        yield Work(zeros(room, values=size * patch))
