"""What a scheduler is told, and what it decides."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import zip_longest

from .request import Priority

ALL_STRATEGIES = ("packed", "padded", "exact", "single")
"""The built-in batching strategies, fastest first."""


@dataclass(frozen=True)
class Footprint:
    """What remains of a request under one batching strategy."""

    key: Hashable | None
    """Only equal keys share a batch. None runs alone."""
    rows: int
    passes: tuple[int, ...]
    """The work of each remaining step, in tokens."""
    padded_shape: tuple[int, int] | None = None
    """(input, output) tokens per row, if the batch is padded to its longest of each."""
    held_bytes: int = 0
    """Memory kept between steps."""
    slices: int = 1
    """Into how many parts a pass can be cut when it is too long for one step."""

    @property
    def work(self) -> int:
        return self.passes[0]

    @property
    def total_work(self) -> int:
        return sum(self.passes)

    @property
    def may_join_range(self) -> bool:
        """Whether it may be one job with others. A scheduler could not see padding inside one."""
        return self.key is not None and self.padded_shape is None


@dataclass(frozen=True, eq=False)
class Job:
    """One request's next step."""

    id: int
    arrival_s: float
    """When the request arrived or, once it has started, when its last step ended."""
    footprint: Footprint
    priority: Priority = Priority.NORMAL
    pool: int | None = None
    """The pool that holds a started request's state. Only that pool may run the job."""


@dataclass(frozen=True)
class Policy:
    window_s: float
    deadline_s: float
    fixed_window: bool = False
    padding_limit: float = 0.25
    """The share of a batch's tokens that may be padding."""
    input_bucket_tokens: int = 2
    output_bucket_tokens: int = 2
    preferred_sizes: tuple[int, ...] = ()
    short_first_s: float = 0.0
    """While its leader has waited less than this, a batch is filled with the shortest requests."""
    longest_wait_s: float = float("inf")
    """What admission promised to every request."""


@dataclass(frozen=True)
class Capacity:
    """What a free pool can take in one step."""

    pool: int
    max_rows: int
    max_work: int
    free_bytes: int = 2**62
    """Room for the state of requests that have not started yet."""
    step_overhead_s: float = float("inf")
    """The part of a step's time that sharing it saves."""


class Trigger(StrEnum):
    """Why a batch left when it did."""

    FULL = "full"
    WINDOW = "window"
    DEADLINE = "deadline"
    IDLE = "idle"


@dataclass(frozen=True)
class Plan:
    jobs: tuple[Job, ...]
    trigger: Trigger


@dataclass(frozen=True)
class Wait:
    """Ask again at this time, or sooner if anything changes."""

    until_s: float


def padding_tokens(footprints: Sequence[Footprint]) -> int:
    """The tokens that a batch computes beyond its requests' own."""
    shapes = [(part.rows, *part.padded_shape) for part in footprints if part.padded_shape]
    if not shapes:
        return 0
    width = max(shape[1] for shape in shapes) + max(shape[2] for shape in shapes)
    return sum(rows * (width - inputs - outputs) for rows, inputs, outputs in shapes)


def sum_footprints(footprints: Sequence[Footprint]) -> Footprint:
    """The footprint of one job that holds all these requests. It has the first one's key."""
    if len(footprints) == 1:
        return footprints[0]
    passes = zip_longest(*[part.passes for part in footprints], fillvalue=0)
    return Footprint(
        footprints[0].key,
        sum([part.rows for part in footprints]),
        tuple(map(sum, passes)),
        held_bytes=sum([part.held_bytes for part in footprints]),
        slices=footprints[0].slices,
    )


def checked_footprint(footprint: Footprint) -> Footprint:
    """For one that a user's batcher made. Raises an error if the engine could not use it."""
    hash(footprint.key)
    if footprint.rows < 1 or min(footprint.passes, default=0) < 1:
        raise ValueError("a footprint needs at least one row, and one token in each pass")
    return footprint
