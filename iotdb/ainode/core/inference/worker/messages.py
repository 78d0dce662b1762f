"""The commands that the node sends to a pool, and the reports that come back.

They hold only plain values and arrays, since a pool may run on another machine.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..api import Footprint, ModelFacts, Series
from ..api.batch import Batch
from ..batching.registry import Strategy
from ..store.spec import ModelSpec
from .selfcheck import Expected

CALIBRATION_S = 3.0
"""The longest that a pool spends on its first timings."""
GRAPHS = "graphs"
ARITHMETIC = "narrow arithmetic"
FUSED = "fused kernels"
ACCELERATIONS = GRAPHS, ARITHMETIC, FUSED
"""The kinds of acceleration, in the order in which they are switched off after faults."""


@dataclass(frozen=True)
class Load:
    """Load a model with the first of `strategies` that passes the self-check.

    The report is `Loaded`, `LoadFailed` or `Broken`.
    """

    spec: ModelSpec
    device: str
    strategies: tuple[Strategy, ...]
    threads: int
    precision: str = "exact"
    without: frozenset[str] = frozenset()
    """The ACCELERATIONS that are switched off, or that may have ended an earlier process."""
    record: Path | None = None
    """The file that remembers a passed self-check."""
    memory_bytes: int = 0
    """On a GPU, the most memory that the pool may hold while it tries accelerations."""


@dataclass(frozen=True)
class RunReference:
    """Compute the reference's answers for the self-check. A pool sends this to its own child.

    The report is `ReferenceRan` or `LoadFailed`.
    """

    spec: ModelSpec
    device: str
    facts: ModelFacts
    threads: int


@dataclass(frozen=True)
class Limit:
    """Limit the pool's memory on its GPU, including what torch has cached. There is no report."""

    memory_bytes: int


@dataclass(frozen=True)
class Calibrate:
    """Time a few steps within these limits. The report is `Calibrated`."""

    threads: int
    longest_step_s: float
    activation_bytes: int
    """The memory for one step's activations."""


@dataclass(frozen=True)
class Step:
    """Run one step for these jobs. The report is `Stepped`, `Interrupted` or `Broken`."""

    ids: list[int]
    """Every job, in the plan's order. Series travel once; after that, a job is its id."""
    batches: list[tuple[Batch, dict[int, int]]]
    """The new jobs: a batch for each set of parameters, with each job's number of series by id."""
    max_work: int
    threads: int


@dataclass(frozen=True)
class Release:
    """Drop these jobs and their state. There is no report."""

    ids: list[int]


@dataclass(frozen=True)
class Loaded:
    """The model is ready to serve."""

    strategy: int
    """An index into the strategies that were offered."""
    memory_bytes: int = 0
    takes_extras: bool = True
    """Whether the strategy may be given "extras", which are quantiles and covariates."""
    arithmetic: str = ""
    """Text for the log, which says what the executor computes in and how far answers shift."""
    accelerations: tuple[str, ...] = ()
    """The ACCELERATIONS that are in use."""


@dataclass(frozen=True)
class ReferenceRan:
    """The reference has run the self-check's probes."""

    expected: Expected


@dataclass(frozen=True)
class LoadFailed:
    """The model cannot be loaded."""

    reason: str


@dataclass(frozen=True)
class Calibrated:
    """The pool's first measurements of what work costs."""

    timings: tuple[tuple[int, float], ...]
    """The work and the seconds of each batch that was timed, the smallest first."""
    token_bytes: int
    """The peak memory of a step, for each token of its work."""


@dataclass(frozen=True)
class Failure:
    """The outcome of a job that failed."""

    reason: str


Outcome: TypeAlias = Series | Footprint | Failure
"""What a step did for a job: its answer, the cost of its remaining steps, or its failure."""


@dataclass(frozen=True)
class Stepped:
    """The result of a step. All answers travel in one array, which is quicker to pickle."""

    outcomes: list[tuple[int, ...] | Footprint | Failure]
    """Each job's outcome, with an answer replaced by its shape."""
    answers: Series
    """The values of all answers, flattened and joined."""
    seconds: float
    splits: int = 0
    """How often jobs had to be run again in smaller groups."""
    out_of_memory: bool = False
    memory_bytes: int = 0
    contended: bool = False
    """Whether other processes wanted its cores."""

    @staticmethod
    def pack(outcomes: Sequence[Outcome]) -> tuple[list[Any], Series]:
        """Return the fields `outcomes` and `answers` for these outcomes."""
        answers = [outcome.ravel() for outcome in outcomes if isinstance(outcome, np.ndarray)]
        shapes = [
            outcome.shape if isinstance(outcome, np.ndarray) else outcome for outcome in outcomes
        ]
        return shapes, np.concatenate(answers) if answers else np.empty(0)

    def unpack(self) -> Iterator[Outcome]:
        """Yield each job's outcome, with the answers as views of `answers`."""
        end = 0
        for outcome in self.outcomes:
            if isinstance(outcome, tuple):
                rows, points = outcome
                start = end
                end = start + rows * points
                yield self.answers[start:end].reshape(outcome)
            else:
                yield outcome


@dataclass(frozen=True)
class Interrupted:
    """The pool gave up its step, as the node asked it to."""


@dataclass(frozen=True)
class Broken:
    """The pool's process can no longer be trusted, and must be replaced."""

    reason: str
    """A phrase that follows the pool's name in a sentence, such as "fails on any input"."""
    culprit: str | None = None
    """One of the ACCELERATIONS, if that is known to be the cause."""


@dataclass(frozen=True)
class Logged:
    """A log record for the node to write. It may come at any time."""

    level: int
    text: str


Command: TypeAlias = Load | RunReference | Limit | Calibrate | Step | Release
Report: TypeAlias = (
    Loaded | LoadFailed | ReferenceRan | Calibrated | Stepped | Interrupted | Broken | Logged
)
