"""All that passes between the node and a pool: plain values and arrays."""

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
ACCELERATIONS = GRAPHS, ARITHMETIC, FUSED = "graphs", "narrow arithmetic", "fused kernels"
"""In the order in which faults take them away."""


@dataclass(frozen=True)
class Load:
    spec: ModelSpec
    device: str
    strategies: tuple[Strategy, ...]
    threads: int
    precision: str = "exact"
    without: frozenset[str] = frozenset()
    """The ACCELERATIONS that are switched off, or that may have ended an earlier process."""
    record: Path | None = None
    """Where its self-check is remembered."""
    memory_bytes: int = 0
    """On a GPU, the most that it may hold while it tries accelerations."""


@dataclass(frozen=True)
class RunReference:
    """From a pool to a process of its own, for the reference's answers to the self-check."""

    spec: ModelSpec
    device: str
    facts: ModelFacts
    threads: int


@dataclass(frozen=True)
class Limit:
    """The most that it may hold on its GPU from now on, with what torch has cached."""

    memory_bytes: int


@dataclass(frozen=True)
class Calibrate:
    threads: int
    longest_step_s: float
    working_bytes: int


@dataclass(frozen=True)
class Step:
    ids: list[int]
    """Every job, in the plan's order. Series travel once; after that, a job is its id."""
    batches: list[tuple[Batch, dict[int, int]]]
    """The new jobs' series, in one array for each set of parameters, and each job's count."""
    max_work: int
    threads: int


@dataclass(frozen=True)
class Release:
    ids: list[int]


@dataclass(frozen=True)
class Loaded:
    strategy: int
    """An index into the strategies that were offered."""
    memory_bytes: int = 0
    extras: bool = True
    """Whether it may be given quantiles and covariates."""
    arithmetic: str = ""
    """For the log: what the executor computes in, and the shift that was measured."""
    accelerations: tuple[str, ...] = ()
    """Those in use."""


@dataclass(frozen=True)
class ReferenceRan:
    expected: Expected


@dataclass(frozen=True)
class LoadFailed:
    reason: str


@dataclass(frozen=True)
class Calibrated:
    timings: tuple[tuple[int, float], ...]
    """(work, seconds)"""
    token_bytes: int


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome: TypeAlias = Series | Footprint | Failure


@dataclass(frozen=True)
class Stepped:
    outcomes: list[tuple[int, ...] | Footprint | Failure]
    """For each job, with an answer's shape in its place."""
    answers: Series
    """One after another, flat."""
    seconds: float
    splits: int = 0
    out_of_memory: bool = False
    memory_bytes: int = 0
    contended: bool = False
    """Whether other processes wanted its cores."""

    @staticmethod
    def pack(outcomes: Sequence[Outcome]) -> tuple[list[Any], Series]:
        answers = [outcome.ravel() for outcome in outcomes if isinstance(outcome, np.ndarray)]
        shapes = [
            outcome.shape if isinstance(outcome, np.ndarray) else outcome for outcome in outcomes
        ]
        return shapes, np.concatenate(answers) if answers else np.empty(0)

    def unpack(self) -> Iterator[Outcome]:
        end = 0
        for outcome in self.outcomes:
            if isinstance(outcome, tuple):
                start, end = end, end + outcome[0] * outcome[1]
                yield self.answers[start:end].reshape(outcome)
            else:
                yield outcome


@dataclass(frozen=True)
class Interrupted:
    """In place of a step's report, when it was asked to give that step up."""


@dataclass(frozen=True)
class Broken:
    """In place of a report: the process must be replaced."""

    reason: str
    """What it does, to follow its name in a sentence."""
    culprit: str | None = None
    """One of the ACCELERATIONS, if that is known to be the cause."""


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


Command: TypeAlias = Load | RunReference | Limit | Calibrate | Step | Release
Report: TypeAlias = (
    Loaded | LoadFailed | ReferenceRan | Calibrated | Stepped | Interrupted | Broken | Logged
)
