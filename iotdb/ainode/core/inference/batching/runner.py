"""What a pool steps: ranges of series under the packed strategy, and requests under any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ..api import Footprint, Request, Series
from ..api.batch import Piece
from .base import Batcher
from .packed import PackedBatcher


class Runner(Protocol):
    def step(self, pieces: Sequence[Piece], max_work: int) -> Sequence[Series | Footprint]: ...

    def release(self, piece_id: int) -> None: ...


def takes_ranges(kind: type[Batcher]) -> bool:
    """A subclass may have its own `step`, which expects requests."""
    return kind is PackedBatcher


def runner_for(batcher: Batcher) -> Runner:
    if isinstance(batcher, PackedBatcher) and takes_ranges(type(batcher)):
        return batcher._packer
    return _AsRequests(batcher)


class _AsRequests:
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher

    def step(self, pieces: Sequence[Piece], max_work: int) -> Sequence[Series | Footprint]:
        return self._batcher.step([_request(piece) for piece in pieces], max_work)

    def release(self, piece_id: int) -> None:
        self._batcher.release(piece_id)


def _request(piece: Piece) -> Request:
    """With values of its own, since the piece's lie among other callers'."""
    return replace(piece.batch, values=piece.batch.values.copy()).request(piece.id)
