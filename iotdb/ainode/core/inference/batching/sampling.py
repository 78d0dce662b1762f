"""Keeps a request's answer its own when its pipeline draws random numbers."""

from __future__ import annotations

import logging
import random
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..api import Request, Series
from ..api.bound import error_in_bounds
from ..api.errors import printable

_log = logging.getLogger(__name__)

_OPTION_SETS_KEPT = 256


class MustRunAlone(Exception):
    """The pipeline's answers to these requests depend on one another."""


class SeededPipeline:
    """Seeds every call, and raises MustRunAlone rather than give answers that sharing has changed.

    A shared call may not move torch's, numpy's or Python's generator. A pipeline's own generator
    cannot be watched, so the first shared call with new options is also compared with lone ones.
    """

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._may_share: dict[Hashable, bool] = {}

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        _seed(requests[0].seed)
        if len(requests) == 1:
            return self._pipeline.forecast(requests)
        options = tuple(sorted(requests[0].options.items()))
        if self._may_share.get(options) is False:
            raise MustRunAlone("these options need a pass for each request")
        untouched = _random_state()
        answers = self._pipeline.forecast(list(map(_copy, requests)))
        shares = _random_state() == untouched
        if shares and options and options not in self._may_share:
            shares = all(self._is_as_alone(requests[end], answers[end]) for end in (0, -1))
        if len(self._may_share) >= _OPTION_SETS_KEPT:
            self._may_share.clear()
        self._may_share[options] = shares
        if not shares:
            message = "%s: requests with the options %s run alone, since a batch would change them"
            _log.info(message, requests[0].model_id, printable(str(dict(options))))
            raise MustRunAlone("its pipeline samples, or mixes a batch's requests")
        return answers

    def reference(self, request: Request) -> Series:
        """The answer exactly as the host would give it: alone, and with no help from us."""
        _seed(request.seed)
        if reference := getattr(self._pipeline, "reference", None):
            return reference(request)
        return self._pipeline.forecast([request])[0]

    def _is_as_alone(self, request: Request, answer: Series) -> bool:
        alone = np.asarray(self.forecast([_copy(request)])[0])
        if not np.isfinite(alone).all():
            raise MustRunAlone("one request fails, which says nothing about its options")
        return error_in_bounds(request.series, np.asarray(answer), alone) <= 1


def _copy(request: Request) -> Request:
    """For a request that may have to run again, since a pipeline may write to its input."""
    return replace(request, series=request.series.copy())


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed records a stack trace for each backend that is not initialised.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


def _random_state() -> list[object]:
    _, keys, position, *_ = np.random.get_state()
    states: list[object] = [random.getstate(), np.asarray(keys).tobytes(), position]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
        if torch.cuda.is_initialized():
            states.append(torch.cuda.get_rng_state().numpy().tobytes())
    return states
