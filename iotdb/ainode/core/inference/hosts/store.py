from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from ..api import InferenceError, ModelFacts
from ..batching.family import ModelFamily
from ..batching.models.recognise import recognise
from ..engine.messages import ModelSpec
from .rpc.structs import Status

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".bin")


@dataclass(frozen=True)
class ModelRow:
    """A row of SHOW MODELS."""

    model_id: str
    model_type: str
    category: str
    state: str


class ModelStore(ABC):
    """A host's models. `register` and `delete` may block; the rest run on the event loop."""

    @abstractmethod
    def knows(self, model_id: str) -> bool: ...

    @abstractmethod
    def spec(self, model_id: str) -> ModelSpec:
        """For a known model. Raises InferenceError if it cannot be served now."""

    @abstractmethod
    def rows(self) -> list[ModelRow]: ...

    @abstractmethod
    def register(self, model_id: str, uri: str) -> Status: ...

    @abstractmethod
    def delete(self, model_id: str) -> Status: ...


def spec_without_files(family: ModelFamily, folder: Path) -> ModelSpec:
    if missing := family.missing_modules():
        raise InferenceError(
            f"Model {family.name} is inactive. It needs the Python module {', '.join(missing)}: "
            f"pip install '{family.install or missing[0]}'"
        )
    readings = (family.read_facts({}),)
    return ModelSpec(family.name, folder, readings, 0, family.pipeline, {"folder": str(folder)})


def row_without_files(family: ModelFamily) -> ModelRow:
    state = "inactive" if family.missing_modules() else "active"
    return ModelRow(family.name, family.model_type, "builtin", state)


def not_ready(model_id: str, state: str, folder: Path) -> InferenceError:
    advice = f"Its download failed; put config.json and model.safetensors into {folder}."
    if state == "activating":
        advice = "Its weights are being downloaded; SHOW MODELS says when it is active."
    return InferenceError(f"Model {model_id} is {state}. {advice if state != 'dropping' else ''}")


def has_checkpoint(folder: Path) -> bool:
    # This runs for every request, and pathlib would take longer than the system calls.
    return all(os.path.isfile(f"{folder}/{name}") for name in ("config.json", "model.safetensors"))


def inspect_folder(
    model_id: str, folder: Path, built_in: bool, has_pipeline: bool
) -> tuple[tuple[ModelFacts, ...], int]:
    """The model's readings and the size of its weights, read again only if the files change."""
    try:
        version = os.stat(f"{folder}/config.json").st_mtime_ns, os.stat(folder).st_mtime_ns
    except OSError as error:
        raise InferenceError(f"Model {model_id} has no readable config.json: {error}") from None
    return _inspect(model_id, folder, built_in, has_pipeline, version)


@functools.lru_cache(maxsize=256)
def _inspect(
    model_id: str, folder: Path, built_in: bool, has_pipeline: bool, version: object
) -> tuple[tuple[ModelFacts, ...], int]:
    sizes = (
        sum(file.stat().st_size for file in folder.glob(f"*{suffix}"))
        for suffix in _WEIGHT_SUFFIXES
    )
    return recognise(model_id, folder, built_in, has_pipeline), next(filter(None, sizes), 0)
