"""From a checkpoint's config to what we know about the model."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api import InferenceError, ModelFacts
from ..api.errors import describe
from ..batching.family import ModelFamily
from ..nn.facts import PackableFacts
from .declared import CONFIG_KEY, DeclaredFacts
from .registry import families, family_of

_log = logging.getLogger(__name__)


def recognise(
    model_id: str,
    folder: Path,
    built_in: bool,
    has_pipeline: bool,
    family: ModelFamily | None = None,
) -> tuple[ModelFacts, ...]:
    """The readings of a model, to be tried in order.

    One that its family's code runs has one. A user's copy of a known architecture with a pipeline
    of its own has two: it keeps the first only if that pipeline agrees with our executor.
    """
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        if family := families().get(model_id) if built_in else family:
            return (_within_reach(model_id, family.read_facts(config), has_pipeline),)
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
    if CONFIG_KEY not in config and (family := family_of(config)) and family.executor:
        with contextlib.suppress(KeyError, InferenceError):
            facts = family.read_facts(config)
            if isinstance(facts, PackableFacts) and not facts.unsupported:
                return [replace(facts, strategies=("packed",))]
    return []
