"""Lists the strategies that a model may use, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..api import ModelFacts
from ..api.facts import FittedFacts
from ..api.loading import find_class
from .base import Batcher
from .fitted import FittedBatcher
from .packed import PackedBatcher
from .through_pipeline import ExactBatcher, PaddedBatcher, SingleBatcher

_FASTEST_FIRST: dict[str, type[Batcher]] = {
    "packed": PackedBatcher,
    "padded": PaddedBatcher,
    "exact": ExactBatcher,
    "fitted": FittedBatcher,
    "single": SingleBatcher,
}


class Strategy(NamedTuple):
    """A batcher, by its built-in name or `module:Class`, and the model facts that it uses."""

    batcher: str
    facts: ModelFacts

    @property
    def packed(self) -> bool:
        """Whether it computes on our executor, and so has no use for the host's pipeline."""
        return issubclass(find_batcher(self.batcher), PackedBatcher)


def find_batcher(name: str) -> type[Batcher]:
    """Return the batcher class for a built-in name or `module:Class`. Raises ValueError."""
    return find_class(name, Batcher, _FASTEST_FIRST)


def strategies_to_try(candidates: Sequence[ModelFacts], wanted: str) -> list[Strategy]:
    """Return the strategies to try, fastest first and safest last.

    `candidates` holds the sets of facts that may describe the model, best first. `wanted` is the
    configured batcher: "auto", a built-in name, or a user's `module:Class`. A built-in name rules
    out the strategies that are faster than it.
    """
    built_in = list(_FASTEST_FIRST)
    allowed = built_in[built_in.index(wanted) :] if wanted in built_in else built_in
    strategies = [
        Strategy(name, facts)
        for facts in candidates
        for name in facts.strategies
        if name in allowed
    ]
    # The last resort is used without a self-check, so it must not batch.
    if not strategies or strategies[-1].batcher != "single":
        strategies.append(Strategy("single", candidates[-1]))
    is_custom = wanted not in (*built_in, "auto")
    can_batch = len(strategies) > 1
    # A user's batcher is written for a network's passes, so it does not replace a model's fits.
    is_fitted = isinstance(candidates[0], FittedFacts)
    if is_custom and can_batch and not is_fitted:
        return [Strategy(wanted, candidates[0]), *strategies]
    return strategies
