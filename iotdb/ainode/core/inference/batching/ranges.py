"""Converts batches into the requests that `Batcher.step` takes, and its outcomes back again.

A range is a batch of consecutive series of one call. An outcome is an answer, or the footprint of
the work that remains. Both views here are lazy, so a `step` that only passes them on pays nothing
for each series.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar, overload

import numpy as np

from ..api import Batch, Footprint, Ragged, Request, Series
from ..api.errors import describe
from ..api.plan import sum_footprints

_Item = TypeVar("_Item")


class WrongOutcomes(ValueError):
    """A step returned, and so may have kept state, but its outcomes do not fit its requests."""


class _LazyList(Sequence[_Item]):
    """A read-only list whose items are built when the first one is read."""

    @cached_property
    def _items(self) -> list[_Item]:
        return self._build()

    def _build(self) -> list[_Item]:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[_Item]: ...
    def __getitem__(self, index: int | slice) -> _Item | list[_Item]:
        return self._items[index]

    def __iter__(self) -> Iterator[_Item]:
        return iter(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


class RequestView(_LazyList[Request]):
    """A request for each series of some batches, which are keyed by their first series' id."""

    def __init__(self, batches: Mapping[int, Batch]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return sum(map(len, self.batches.values()))

    def ids(self) -> list[int]:
        """Return the id of each request, without building the requests."""
        return [
            series_id
            for first_id, batch in self.batches.items()
            for series_id in range(first_id, first_id + len(batch))
        ]

    def _build(self) -> list[Request]:
        # A step may write to its input, and a failed step is retried, so it gets a copy. The
        # requests are views of that copy, so the batches and the requests always agree.
        self.batches = {first_id: batch.copy() for first_id, batch in self.batches.items()}
        return [
            batch.request(first_id + index, index)
            for first_id, batch in self.batches.items()
            for index in range(len(batch))
        ]


class OutcomeView(_LazyList[Series | Footprint]):
    """Presents the outcomes of whole batches as one outcome for each request."""

    def __init__(self, requests: RequestView, by_batch: Sequence[Series | Footprint]) -> None:
        self.requests = requests
        self.by_batch = by_batch

    def __len__(self) -> int:
        return len(self.requests)

    def _build(self) -> list[Series | Footprint]:
        outcomes: list[Series | Footprint] = []
        for batch, outcome in zip(self.requests.batches.values(), self.by_batch, strict=True):
            if isinstance(outcome, Footprint):
                outcomes += [_equal_share(outcome, len(batch))] * len(batch)
            else:
                outcomes += Ragged(outcome, batch.future.offsets)
        return outcomes


class DividedRanges:
    """Tracks ranges whose series finish in different steps.

    The engine sees a range as one job, so the early answers are kept here until all are ready.
    """

    def __init__(self) -> None:
        self._outcomes: dict[int, list[Series | Footprint]] = {}

    def requests(self, batches: Mapping[int, Batch]) -> RequestView:
        """Return the series of these batches that take part in the next step."""
        if not self._outcomes:
            return RequestView(batches)
        parts = {}
        for first_id, batch in batches.items():
            if first_id in self._outcomes:
                for index in _next_to_step(self._outcomes[first_id]):
                    parts[first_id + index] = batch.slice(index, index + 1)
            else:
                parts[first_id] = batch
        return RequestView(parts)

    def gather(
        self,
        batches: Mapping[int, Batch],
        requests: RequestView,
        outcomes: Sequence[Series | Footprint],
    ) -> Sequence[Series | Footprint]:
        """Combine the requests' outcomes into one for each batch. Raises WrongOutcomes."""
        if (
            isinstance(outcomes, OutcomeView)
            and outcomes.requests is requests
            and self._outcomes.keys().isdisjoint(batches)
        ):
            # The step worked on whole batches, so there is nothing to combine.
            return outcomes.by_batch
        outcomes = list(outcomes)
        if len(outcomes) != len(requests):
            raise WrongOutcomes(f"{len(outcomes)} answers came back for {len(requests)} requests")
        by_id = dict(zip(requests.ids(), outcomes, strict=True))
        return [
            by_id[first_id] if len(batch) == 1 else self._gather_range(first_id, batch, by_id)
            for first_id, batch in batches.items()
        ]

    def release(self, first_id: int) -> None:
        """Forget the outcomes that are kept for this range."""
        self._outcomes.pop(first_id, None)

    def _gather_range(
        self, first_id: int, batch: Batch, by_id: Mapping[int, Series | Footprint]
    ) -> Series | Footprint:
        earlier = self._outcomes.pop(first_id, [])
        outcomes = []
        for index, horizon in enumerate(batch.horizons):
            if first_id + index in by_id:
                shape = batch.params.outputs, horizon
                outcomes.append(_checked_outcome(by_id[first_id + index], shape))
            else:
                outcomes.append(earlier[index])
        if footprints := [outcome for outcome in outcomes if isinstance(outcome, Footprint)]:
            self._outcomes[first_id] = outcomes
            return sum_footprints(footprints)
        return np.concatenate([np.asarray(outcome) for outcome in outcomes], axis=1)


def _next_to_step(outcomes: Sequence[Series | Footprint]) -> list[int]:
    """Return the indices of the first unfinished series, and of those that may share its step."""
    keys = {
        index: outcome.key
        for index, outcome in enumerate(outcomes)
        if isinstance(outcome, Footprint)
    }
    first = min(keys)
    if keys[first] is None:
        return [first]
    return [index for index, key in keys.items() if key == keys[first]]


def _checked_outcome(outcome: object, shape: tuple[int, int]) -> Series | Footprint:
    """Return the outcome, or raise WrongOutcomes if it is an answer of another shape.

    One answer of the wrong length would shift those of the other series in its range.
    """
    if isinstance(outcome, Footprint):
        return outcome
    try:
        answer = np.asarray(outcome, np.float64)
    except (TypeError, ValueError) as error:
        raise WrongOutcomes(f"an answer is not an array of numbers ({describe(error)})") from error
    if answer.shape != shape:
        raise WrongOutcomes(f"an answer has the shape {answer.shape}, not {shape}")
    return answer


def _equal_share(footprint: Footprint, series_count: int) -> Footprint:
    """Return one series' share of a range's footprint, with as many steps as the range has."""
    return replace(
        footprint,
        rows=footprint.rows // series_count,
        passes=tuple(-(-work // series_count) for work in footprint.passes),
        held_bytes=footprint.held_bytes // series_count,
    )
