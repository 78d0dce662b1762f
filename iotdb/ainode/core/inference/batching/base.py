from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..api import Footprint, ModelFacts, Request, Series
from .model import Model


class Batcher(ABC):
    """Runs requests together so that each gets the answer it would get alone.

    `footprint` is called in the node, to group and price requests. The instance lives in a pool.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        """Who may share a step with this request, and what it costs."""

    @abstractmethod
    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        """Advance every request: return its answer, or the footprint of what remains.

        Keep state only if the step succeeds, since one that raises is retried in halves. The work
        is above `max_work` only for a lone request; stop part-way then, if you can.
        """

    def release(self, request_id: int) -> None:  # noqa: B027
        """Drop any state kept for a request that will not be stepped again."""
