from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Series: TypeAlias = npt.NDArray[np.float64]
"""[targets, points]. NaN marks a gap."""

FLOAT32_MAX = float(np.finfo(np.float32).max)
DEFAULT_SEED = 2021


class Priority(IntEnum):
    """A smaller value runs first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


@dataclass(frozen=True, eq=False)
class Request:
    """One validated forecast, as a pool receives it."""

    id: int
    model_id: str
    series: Series
    horizon: int
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = DEFAULT_SEED
    quantiles: tuple[float, ...] = ()
    """In the answer, each target's row is followed by a row for each of these levels."""
    past_covariates: Series | None = None
    """[covariates, points]"""
    future_covariates: Series | None = None
    """[covariates, horizon], with NaN where the future is not known."""

    @property
    def targets(self) -> int:
        return int(self.series.shape[0])

    @property
    def points(self) -> int:
        return int(self.series.shape[1])

    @property
    def columns(self) -> int:
        """Targets and covariates."""
        return self.targets + (0 if self.past_covariates is None else len(self.past_covariates))
