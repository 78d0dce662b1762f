"""The one registry of model families: each folder here, then other packages' entry points."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from ..api import InferenceError, ModelFacts
from ..api.errors import describe
from ..batching.family import ModelFamily
from ..nn.facts import PackableFacts
from .declared import CONFIG_KEY, DeclaredFacts

_log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "ainode_batching.models"


@functools.cache
def builtin_families() -> Mapping[str, ModelFamily]:
    """Return the built-in families by name, from the `FAMILIES` of every folder here."""
    by_name: dict[str, ModelFamily] = {}
    for module in pkgutil.iter_modules(sys.modules[__package__].__path__, f"{__package__}."):
        if module.ispkg:
            offered = getattr(importlib.import_module(module.name), "FAMILIES", ())
            if isinstance(offered, ModelFamily):
                raise TypeError(f"{module.name}.FAMILIES must be a tuple. Is a comma missing?")
            by_name.update((family.name, family) for family in offered)
    return by_name


@functools.cache
def families() -> Mapping[str, ModelFamily]:
    """Return all families by name: the built-in ones, and those of other packages.

    A built-in family that is downloaded on demand gives way to a package's family of the same
    name, since that package may have offered the model before we did.
    """
    by_name = {name: family for name, family in builtin_families().items() if not family.on_demand}
    for origin, family in _from_entry_points():
        if by_name.setdefault(family.name, family) is not family:
            _log.error(
                "The model family %s of %s is left out: its name is taken. Give it another name.",
                family.name,
                origin,
            )
    for name, family in builtin_families().items():
        by_name.setdefault(name, family)
    return by_name


def packed_models() -> list[str]:
    """Return the ids of the built-in models that have a packed executor."""
    return [name for name, family in builtin_families().items() if family.executor]


def packed_models_with(ability: str) -> list[str]:
    """Return the packed models whose facts have this flag set, such as "takes_covariates".

    These ids are recommended to users, so a model that some host cannot run is left out.
    """
    packed = [builtin_families()[name] for name in packed_models()]
    return [
        family.name
        for family in packed
        if getattr(family.facts, ability) and not family.needs_check
    ]


def default_model() -> str:
    """Return the model for a command that names none: the built-in one that can do the most."""
    return packed_models_with("takes_covariates")[0]


def find_family(config: Mapping[str, Any]) -> ModelFamily | None:
    """Return the first family that recognises a user's config.json, or None."""
    for family in families().values():
        try:
            if family.matches_config(config):
                return family
        except Exception as error:
            _log.warning("The model family %s failed on a config: %s", family.name, describe(error))
    return None


def read_candidate_facts(
    model_id: str, config: Mapping[str, Any], family: ModelFamily | None, has_pipeline: bool
) -> tuple[ModelFacts, ...]:
    """Return the facts that may describe a model, in the order in which a pool tries them.

    A model that `family` runs has one set of facts. With no `family`, the model brings its own
    pipeline. If its architecture is known all the same, that architecture's facts come first, and
    a pool keeps them only if the pipeline agrees with our executor.
    """
    try:
        if family:
            return (_drop_unsupported_packing(model_id, family.read_facts(config), has_pipeline),)
        return (*_facts_of_known_architecture(config), DeclaredFacts.from_config(config))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise InferenceError(
            f"Model {model_id} has an unusable config.json ({describe(error)}). Correct that file."
        ) from error


def _drop_unsupported_packing(model_id: str, facts: ModelFacts, has_pipeline: bool) -> ModelFacts:
    """Remove `packed`, the first strategy, if the executor cannot run the model's config."""
    if not isinstance(facts, PackableFacts) or not facts.unsupported:
        return facts
    if not has_pipeline:
        raise InferenceError(
            f"Model {model_id} has a config that the packed executor does not support "
            f"({facts.unsupported}), and this host has no other way to run it. "
            "Use a supported checkpoint, or a host that has the model's own pipeline."
        )
    _log.warning("%s: the packed strategy does not apply (%s)", model_id, facts.unsupported)
    return replace(facts, strategies=facts.strategies[1:])


def _facts_of_known_architecture(config: Mapping[str, Any]) -> list[ModelFacts]:
    """Return the facts under which one of our executors could run this config, if any can."""
    if CONFIG_KEY in config:
        # A declared rule, even an empty one, keeps a model on its own pipeline.
        return []
    family = find_family(config)
    if family and family.executor:
        with contextlib.suppress(KeyError, InferenceError):
            facts = family.read_facts(config)
            if isinstance(facts, PackableFacts) and not facts.unsupported:
                return [replace(facts, strategies=("packed",))]
    return []


def _from_entry_points() -> Iterator[tuple[str, ModelFamily]]:
    """Yield other packages' families, each after the name of the object that declares it."""
    entries = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    for entry in entries:
        try:
            loaded = entry.load()
            offered = loaded if isinstance(loaded, list | tuple) else [loaded]
            if not all(isinstance(family, ModelFamily) for family in offered):
                raise TypeError(f"it is neither a ModelFamily nor a list of them, but {loaded!r}")
            if not all(family.pipeline for family in offered):
                raise ValueError('it names no pipeline. Set pipeline="module:function"')
        except (Exception, SystemExit) as error:
            _log.error("The model family at %s is left out: %s", entry.value, describe(error))
        else:
            for family in offered:
                yield entry.value, family
