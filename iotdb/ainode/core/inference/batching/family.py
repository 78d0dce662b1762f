from __future__ import annotations

import importlib.util
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..api import InferenceError, ModelFacts
from ..api.limits import MAX_MODEL_ID_CHARS
from ..nn.facts import PackableFacts
from .fact_checks import faults_of

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
CHECKPOINT_FILES = (CONFIG_FILE, WEIGHTS_FILE)


class _ReadsConfig(Protocol):
    def from_config(self, config: Mapping[str, Any]) -> ModelFacts: ...


@dataclass(frozen=True)
class Download:
    """Where a built-in model's files are on Hugging Face."""

    repository: str
    revision: str = "main"
    sha256: Mapping[str, str] = field(default_factory=dict)
    """By file name. A downloaded file with another digest is not accepted."""


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """All that a host needs to serve one kind of model.

    The node imports it, so it only names the code that the pools import.
    """

    name: str
    """The id of its built-in model. It has one if it has a download, or needs no files."""
    model_type: str
    """As SHOW MODELS gives it."""
    facts: ModelFacts | _ReadsConfig = field(default_factory=ModelFacts)
    """Or a ModelFacts subclass with the class method `from_config`, for each checkpoint's own."""
    files: tuple[str, ...] = CHECKPOINT_FILES
    """What it reads from a model's folder."""
    recognises: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether a user's config.json is one of this family. By default its model_type says so."""
    download: Download | None = None
    pipeline: str | None = None
    """`module:function`, called as (model_id, device=, folder=) for the reference pipeline."""
    requires: tuple[str, ...] = ()
    """The top-level modules that the pipeline imports and that may not be installed."""
    install: str = ""
    """What to give pip for them."""
    executor: str | None = None
    """`module:Class` of the packed executor. That interface is private, so ours alone have one."""

    def __post_init__(self) -> None:
        if not is_model_id(self.name):
            raise ValueError(f"the name {self.name!r} cannot be a model's id")
        if not (isinstance(self.facts, ModelFacts) or hasattr(self.facts, "from_config")):
            raise TypeError("facts must be a ModelFacts, or a class with from_config")
        if self.files and CONFIG_FILE not in self.files:
            raise ValueError(f"files must be empty or include {CONFIG_FILE}")
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in self.files):
            raise ValueError("files must be plain names")
        if not isinstance(self.model_type, str):
            raise TypeError("model_type must be text")
        if isinstance(self.requires, str) or not all(map(str.isidentifier, self.requires)):
            raise ValueError("requires must be a tuple of top-level modules")

    @property
    def has_built_in_model(self) -> bool:
        return self.download is not None or not self.files

    def read_facts(self, config: Mapping[str, Any]) -> ModelFacts:
        """Checked here, so that bad facts fail their own model and no other family."""
        facts = self.facts if isinstance(self.facts, ModelFacts) else self.facts.from_config(config)
        if not isinstance(facts, ModelFacts):
            raise TypeError("from_config must return a ModelFacts")
        if self.executor and isinstance(facts, PackableFacts):
            facts = replace(facts, executor=self.executor)
        if fault := next(faults_of(facts), None):
            raise InferenceError(f"The facts that the family {self.name} gives are wrong: {fault}.")
        # They travel to each pool.
        pickle.dumps(facts)
        return facts

    def claims(self, config: Mapping[str, Any]) -> bool:
        if self.recognises:
            return self.recognises(config)
        return bool(self.files) and config.get("model_type") == self.model_type

    def missing_modules(self) -> list[str]:
        return [name for name in self.requires if importlib.util.find_spec(name) is None]


def is_model_id(text: str) -> bool:
    """An id becomes the name of a folder."""
    return bool(re.fullmatch(rf"[\w-]{{1,{MAX_MODEL_ID_CHARS}}}", text))
