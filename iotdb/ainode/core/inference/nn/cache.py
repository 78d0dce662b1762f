"""The keys and values that a series keeps between its passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..api.ragged import Counts, spans, starts_of


class Cache(NamedTuple):
    """A pass writes only past `tokens`, so one that fails leaves the cache as it was."""

    slots: Tensor
    """[every token that the series will feed, layers, 2 x heads, head size]"""
    tokens: int


@dataclass(frozen=True)
class Past:
    """The caches of a pass's sequences, which attention reads and extends."""

    cached: Tensor
    fed: Tensor
    addresses: Tensor
    """Of each sequence's slots, or 0. Through these, one graph serves any caches."""
    layers: int
    slots: Mapping[int, Tensor]

    @cached_property
    def joined(self) -> _Joined:
        return _Joined(self)


class _Joined:
    """For attention that wants each sequence's old and new keys in one piece."""

    def __init__(self, past: Past) -> None:
        cached, fed = past.cached.cpu().numpy(), past.fed.cpu().numpy()
        self.key_lengths: Counts = cached + fed
        self._layers, self._device = past.layers, past.fed.device
        holders = sorted(past.slots)
        self._spaces = [past.slots[n][cached[n] : cached[n] + fed[n]] for n in holders]
        self._kept_rows = self._rows(starts_of(fed)[holders], fed[holders])
        self._kept: list[Tensor] = []
        old = [past.slots[n][: cached[n]] for n in np.flatnonzero(cached).tolist()]
        self._old = torch.cat(old) if old else None
        if old:
            starts = starts_of(self.key_lengths)
            self._old_rows = self._rows(starts, cached)
            self._new_rows = self._rows(starts + cached, fed)

    def __call__(self, layer: int, new: Tensor) -> Tensor:
        if self._spaces:
            self._keep(new[self._kept_rows])
        if self._old is None:
            return new
        joined = new.new_empty(len(self._old) + len(new), *new.shape[1:])
        joined.index_copy_(0, self._old_rows, self._old[:, layer])
        return joined.index_copy_(0, self._new_rows, new)

    def _keep(self, known: Tensor) -> None:
        """One copy for each series, after the last layer."""
        self._kept.append(known)
        if len(self._kept) == self._layers:
            by_layer = [each.split([len(space) for space in self._spaces]) for each in self._kept]
            for space, *own in zip(self._spaces, *by_layer, strict=True):
                torch.stack(own, dim=1, out=space)

    def _rows(self, starts: Counts, lengths: Counts) -> Tensor:
        return torch.from_numpy(spans(starts, lengths)).to(self._device)
