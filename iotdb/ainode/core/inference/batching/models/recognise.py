"""From a checkpoint's config to what we know about the model."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...api import InferenceError, ModelFacts
from ...api.errors import describe
from .chronos2 import Chronos2Facts
from .declared import CONFIG_KEY, DeclaredFacts
from .moirai2 import Moirai2Facts
from .moment import MomentFacts
from .packable import PackableFacts
from .sundial import SundialFacts
from .timer_xl import TimerFacts
from .toto import TotoFacts

_log = logging.getLogger(__name__)

_BUILT_IN: dict[str, Callable[[Mapping[str, Any]], ModelFacts]] = {
    "chronos2": Chronos2Facts.from_config,
    "timer_xl": TimerFacts.from_config,
    "sundial": SundialFacts.from_config,
    "moirai2": Moirai2Facts.from_config,
    "toto": TotoFacts.from_config,
    "moment": MomentFacts.from_config,
}
_ARCHITECTURES = {"timer": "timer_xl", "sundial": "sundial"}


def recognise(
    model_id: str, folder: Path, built_in: bool, has_pipeline: bool
) -> tuple[ModelFacts, ...]:
    """The readings of a model, to be tried in order.

    A user's copy of a known architecture has two: it keeps the first only if its own pipeline
    agrees with our executor.
    """
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        if built_in and model_id in _BUILT_IN:
            return (_within_reach(model_id, _BUILT_IN[model_id](config), has_pipeline),)
        return (*_as_a_copy(config), DeclaredFacts.from_config(config))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise InferenceError(
            f"Model {model_id} has an unusable config.json ({describe(error)})."
        ) from error


def _within_reach(model_id: str, facts: ModelFacts, has_pipeline: bool) -> ModelFacts:
    if not isinstance(facts, PackableFacts) or not facts.unsupported:
        return facts
    if not has_pipeline:
        raise InferenceError(
            f"Model {model_id} has a config that the packed executor does not support "
            f"({facts.unsupported}), and this host has no other way to run it."
        )
    _log.warning("%s: the packed strategy does not apply (%s)", model_id, facts.unsupported)
    return replace(facts, strategies=facts.strategies[1:])


def _as_a_copy(config: Mapping[str, Any]) -> list[ModelFacts]:
    known = "chronos2" if "chronos_config" in config else None
    known = known or _ARCHITECTURES.get(config.get("model_type", ""))
    if known and CONFIG_KEY not in config:
        with contextlib.suppress(KeyError):
            facts = _BUILT_IN[known](config)
            if isinstance(facts, PackableFacts) and not facts.unsupported:
                return [replace(facts, strategies=("packed",))]
    return []
