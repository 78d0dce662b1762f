from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from operator import lt
from typing import Any, TypeVar

from ..api import Batch, Ragged
from ..api.ragged import consecutive

_Result = TypeVar("_Result")


class CaptureFailed(Exception):
    """A graph was not recorded. torch's stream and allocator may still be recording, for good."""


@dataclass(frozen=True)
class DecodeGroup:
    """Series with equal parameters that have had the same number of passes."""

    inputs: Batch
    """What the next pass reads. The horizons are what is still to be predicted."""
    passes_done: int = 0
    states: Sequence[Any] = ()
    """What the executor keeps between passes: nothing, or one entry for each series."""

    @classmethod
    def concat(cls, groups: Sequence[DecodeGroup]) -> DecodeGroup:
        """The groups must have the same key."""
        if len(groups) == 1:
            return groups[0]
        inputs = Batch.concat([group.inputs for group in groups])
        states = [state for group in groups for state in group.states]
        return cls(inputs, groups[0].passes_done, states)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def key(self) -> Hashable:
        return self.inputs.params.key, self.passes_done

    def slice(self, start: int, stop: int) -> DecodeGroup:
        inputs = self.inputs.slice(start, stop)
        return DecodeGroup(inputs, self.passes_done, self.states[start:stop])

    def split(self, counts: Sequence[int]) -> list[DecodeGroup]:
        return [self.slice(start, stop) for start, stop in consecutive(counts)]

    def advanced(self, inputs: Batch, states: Sequence[Any] = ()) -> DecodeGroup:
        """The group that these inputs form after one more pass."""
        return DecodeGroup(inputs, self.passes_done + 1, states)


@dataclass(frozen=True)
class PassResult:
    """What one pass did for one decode group."""

    predicted: Ragged
    """The new points of each series, with `Params.outputs` rows."""
    unfinished: DecodeGroup | None = None
    """The series that have not reached their horizon, in order."""

    @classmethod
    def concat(cls, parts: Sequence[PassResult]) -> PassResult:
        predicted = Ragged.concat([part.predicted for part in parts])
        unfinished = [part.unfinished for part in parts if part.unfinished]
        return cls(predicted, DecodeGroup.concat(unfinished) if unfinished else None)

    def split(self, groups: Sequence[DecodeGroup]) -> list[PassResult]:
        """The result for each of the groups that were concatenated for this pass."""
        if len(groups) == 1:
            return [self]
        bounds = consecutive([len(group) for group in groups])
        parts = [self.predicted.slice(start, stop) for start, stop in bounds]
        if self.unfinished is None:
            return [PassResult(part) for part in parts]
        counts = [
            sum(map(lt, part.lengths, group.inputs.horizons))
            for part, group in zip(parts, groups, strict=True)
        ]
        return [
            PassResult(part, unfinished or None)
            for part, unfinished in zip(parts, self.unfinished.split(counts), strict=True)
        ]


class Executor(ABC):
    """Groups are never changed, so a pass that fails leaves every series as it was."""

    @abstractmethod
    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        """One forward pass. Wherever it may be paused, it yields the share that is done."""

    def finish_pass(self, groups: Sequence[DecodeGroup]) -> list[PassResult]:
        return finish(self.run_pass(groups))


def finish(running: Generator[float, None, _Result]) -> _Result:
    while True:
        try:
            next(running)
        except StopIteration as finished:
            return finished.value
