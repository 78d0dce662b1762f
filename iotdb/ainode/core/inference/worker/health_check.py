from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..api.batch import Batch
from ..api.errors import describe
from ..batching import Batcher
from .messages import Failure, Outcome
from .selfcheck import run_together

_ID = -1


class HealthCheck:
    """Tells a bad request from a broken process, such as one after a sticky CUDA error.

    When a step answers nobody, it runs the quickest request that this process has answered before.
    """

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._quickest: Batch | None = None
        self._seconds = math.inf

    def answered(self, batch: Batch, seconds: float) -> None:
        if seconds < self._seconds and len(batch) == 1:
            self._quickest, self._seconds = replace(batch, values=batch.values.copy()), seconds

    def fault_after(self, outcomes: Sequence[Outcome]) -> str | None:
        """What is wrong with the process, if anything."""
        if not (self._quickest and all(isinstance(outcome, Failure) for outcome in outcomes)):
            return None
        request = replace(self._quickest, values=self._quickest.values.copy()).request(_ID)
        try:
            (answer,) = run_together(self._batcher, [request])
            return None if np.isfinite(answer).all() else "its answers hold NaN or infinity"
        except Exception as error:
            return describe(error)
