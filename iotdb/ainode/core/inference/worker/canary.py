from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..api import Request
from ..api.batch import Piece
from ..api.errors import describe
from ..batching import Batcher
from .messages import Failure, Outcome
from .selfcheck import run_together

_ID = -1


class Canary:
    """Tells a bad request from a broken process, such as one after a sticky CUDA error.

    When a step answers nobody, it runs the quickest request that this process has answered before.
    """

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._request: Request | None = None
        self._seconds = math.inf

    def passed(self, request: Request, seconds: float) -> None:
        if seconds < self._seconds:
            self._request = replace(request, id=_ID, series=request.series.copy())
            self._seconds = seconds

    def fault_after(
        self, pieces: Sequence[Piece], outcomes: Sequence[Outcome], seconds: float
    ) -> str | None:
        """What is wrong with the process, if anything."""
        first = pieces[0]
        if isinstance(outcomes[0], np.ndarray):
            if seconds < self._seconds and len(first.batch) == 1 and not first.footprint:
                self.passed(first.batch.request(_ID), seconds)
        elif self._request and all(isinstance(outcome, Failure) for outcome in outcomes):
            request = replace(self._request, series=self._request.series.copy())
            try:
                if not np.isfinite(run_together(self._batcher, [request])[0]).all():
                    return "its answers hold NaN or infinity"
            except Exception as error:
                return describe(error)
        return None
