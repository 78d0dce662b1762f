from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..api import InferenceError
from ..api.errors import CreateRefused, DropRefused, describe, printable
from ..batching.family import CHECKPOINT_FILES, CONFIG_FILE, ModelFamily
from ..families.recognise import recognise
from ..families.registry import families, family_of
from ..wire.structs import Status
from .downloads import Downloader
from .files import Unusable, all_files, check_files, fault_of, read_config, weight_files
from .origin import Origin
from .spec import ModelSpec
from .user_folders import UserFolders, folder_at

_log = logging.getLogger(__name__)

# Stock's codes.
_ALREADY_EXISTS, _DOES_NOT_EXIST, _CANNOT_DROP = 1503, 1504, 1507


@dataclass(frozen=True)
class ModelRow:
    """A row of SHOW MODELS."""

    model_id: str
    model_type: str
    category: str
    state: str


class Loader(NamedTuple):
    """As in ModelSpec. With no function, our executor alone runs the model."""

    function: str | None
    arguments: Mapping[str, Any]


class NeedsPlugin(Unusable):
    def __init__(self, why: str) -> None:
        super().__init__(f"It needs the plugin host, since {why}.")


class ModelStore:
    """The models in stock AINode's folders. By itself it runs only what a family's code can.

    `register` and `delete` block, and run on one thread; the rest run on the event loop.
    """

    def __init__(self, models_folder: Path) -> None:
        self._built_in_root = models_folder / "builtin"
        self._user_folders = UserFolders(models_folder / "user_defined")
        self._users = set(self._user_folders.model_ids())
        # Installing a family must not take a user's id.
        self._built_in = {
            n: f for n, f in self._built_in_families().items() if n not in self._users
        }
        self._downloaders: dict[str, Downloader] = {}
        self._specs: dict[str, tuple[set[str], ModelSpec]] = {}
        """With the names that were in a user's folder, whose code may need any of them."""

    def download_missing(self) -> None:
        """In the background, as stock AINode does at start, and from now on what gets damaged."""
        self._user_folders.remove_leftovers()
        for model_id, family in self._built_in.items():
            if family.download and self._can_run(family):
                folder = self._folder(model_id)
                self._downloaders[model_id] = Downloader(family, folder)
                if fault_of(folder, family.files):
                    self._downloaders[model_id].begin()

    def retry_download(self, model_id: str) -> None:
        """Now, if one has failed."""
        if downloader := self._downloaders.get(model_id):
            downloader.hurry()

    def knows(self, model_id: str) -> bool:
        return model_id in self._built_in or model_id in self._users

    def spec(self, model_id: str) -> ModelSpec:
        """For a known model. Raises InferenceError if it cannot be served now."""
        try:
            return self._stored_spec(model_id)
        except Unusable as fault:
            raise InferenceError(self._why_not(model_id, fault)) from None

    def rows(self) -> list[ModelRow]:
        built_in = [
            ModelRow(name, family.model_type, "builtin", self._state(name))
            for name, family in self._built_in.items()
        ]
        return built_in + [
            ModelRow(name, _model_type(self._folder(name)), "user_defined", self._state(name))
            for name in sorted(self._users)
        ]

    def register(self, model_id: str, uri: str) -> Status:
        """The id must be fit to name a folder."""
        # One that was put there by hand since the start is not overwritten either.
        if not self.knows(model_id) and os.path.lexists(self._folder(model_id)):
            self._users = self._users | {model_id}
        if self.knows(model_id):
            return Status(_ALREADY_EXISTS, f"Model {model_id} already exists")
        try:
            origin = self._read(model_id, folder_at(uri), None).origin
            assert origin
            self._user_folders.add(model_id, origin)
        except (Unusable, OSError) as error:
            raise CreateRefused(f"Model {model_id} cannot be created. {error}") from None
        self._users = self._users | {model_id}
        _log.info("Created %s from %s", model_id, printable(uri, 500))
        return Status()

    def delete(self, model_id: str) -> Status:
        if model_id in self._built_in:
            raise DropRefused(f"Cannot delete built-in model: {model_id}")
        if model_id not in self._users:
            return Status(_DOES_NOT_EXIST, f"Model {printable(model_id)} does not exist")
        try:
            self._user_folders.remove(model_id)
        except OSError as error:
            return Status(_CANNOT_DROP, f"Model {model_id} cannot be dropped: {error}")
        self._users = self._users - {model_id}
        self._specs.pop(model_id, None)
        _log.info("Dropped %s", model_id)
        return Status()

    def _built_in_families(self) -> Mapping[str, ModelFamily]:
        return {name: each for name, each in families().items() if each.has_built_in_model}

    def _loader(self, family: ModelFamily) -> Loader:
        """Raises Unusable."""
        return standalone_loader(family)

    def _loader_of_own_code(self, config: Mapping[str, Any]) -> Loader:
        """For a model that brings its pipeline in its folder. Raises Unusable."""
        raise NeedsPlugin("its config.json names a pipeline_cls, which is code in its folder")

    def _can_run(self, family: ModelFamily) -> bool:
        try:
            self._loader(family)
        except Unusable:
            return False
        return True

    def _folder(self, model_id: str) -> Path:
        root = self._built_in_root if model_id in self._built_in else self._user_folders.root
        return root / model_id

    def _stored_spec(self, model_id: str) -> ModelSpec:
        """Read again only if the files change. Raises Unusable."""
        folder, family = self._folder(model_id), self._built_in.get(model_id)
        names = set() if family else set(all_files(folder))
        names_then, spec = self._specs.get(model_id, (None, None))
        if not spec or names != names_then or (spec.origin and not spec.origin.is_current()):
            spec = self._read(model_id, folder, family)
            self._specs[model_id] = names, spec
        return spec

    def _read(self, model_id: str, folder: Path, family: ModelFamily | None) -> ModelSpec:
        """Without a family, config.json says what the model is. Raises Unusable."""
        try:
            if family and not family.files:
                function, arguments = self._loader(family)
                arguments = {**arguments, "folder": str(folder)}
                return ModelSpec(model_id, folder, (family.read_facts({}),), 0, function, arguments)
            return self._read_files(model_id, folder, family)
        except Unusable:
            raise
        except InferenceError as error:
            raise Unusable(str(error)) from None
        except Exception as error:
            # A family's code may be another package's, and one model must not spoil SHOW MODELS.
            raise Unusable(f"{folder} cannot be used ({describe(error)}).") from None

    def _read_files(self, model_id: str, folder: Path, family: ModelFamily | None) -> ModelSpec:
        loader = self._loader(family) if family else None
        check_files(folder, [CONFIG_FILE])
        # Stamped before it is read, so that no change goes unnoticed.
        stamped, config = Origin.of(folder, [CONFIG_FILE]), read_config(folder)
        if family is None and config.get("pipeline_cls"):
            loader, names = self._loader_of_own_code(config), list(all_files(folder))
            # Stock demands a model.safetensors, so a model without one may have an empty one.
            checked = [name for name in weight_files(names) if (folder / name).stat().st_size]
        else:
            family = family or _known_family(folder, config)
            loader, names, checked = (
                loader or self._loader(family),
                [*family.files],
                [*family.files],
            )
        present = Origin.of(folder, [name for name in names if (folder / name).is_file()])
        check_files(folder, checked)
        origin = Origin(folder, {**present.stamps, **stamped.stamps})
        readings = recognise(model_id, folder, False, loader.function is not None, family)
        size = sum((folder / name).stat().st_size for name in weight_files(names))
        arguments = {**loader.arguments, "folder": str(folder)}
        name = family.name if family else None
        return ModelSpec(model_id, folder, readings, size, loader.function, arguments, origin, name)

    def _state(self, model_id: str) -> str:
        try:
            self._stored_spec(model_id)
        except Unusable as fault:
            if downloader := self._downloaders.get(model_id):
                return "activating" if downloader.fetching else "inactive"
            # Where stock has no such case, the state gives the reason.
            plain = model_id in self._built_in and not isinstance(fault, NeedsPlugin)
            return "inactive" if plain else f"inactive: {fault}"
        return "active"

    def _why_not(self, model_id: str, fault: Unusable) -> str:
        downloader = self._downloaders.get(model_id)
        if not (downloader and fault_of(self._folder(model_id), self._built_in[model_id].files)):
            return f"Model {model_id} is inactive. {fault}"
        downloader.begin()
        if downloader.failure:
            return (
                f"Model {model_id} is inactive. {fault} Its download failed "
                f"({downloader.failure}) and is being retried; SHOW MODELS says when it is active."
            )
        return (
            f"Model {model_id} is activating. {str(fault).partition('. ')[0]}, and is being "
            "downloaded; SHOW MODELS says when it is active."
        )


def standalone_loader(family: ModelFamily) -> Loader:
    """With what this machine has installed. Raises Unusable."""
    missing = family.missing_modules()
    if family.pipeline and not missing:
        return Loader(family.pipeline, {})
    if family.executor:
        return Loader(None, {})
    if missing:
        raise Unusable(
            f"It needs the Python module {', '.join(missing)}: "
            f"pip install '{family.install or missing[0]}'"
        )
    raise NeedsPlugin(f"only stock AINode has the code of {family.name}")


def has_checkpoint(folder: Path) -> bool:
    return fault_of(folder, CHECKPOINT_FILES) is None


def _known_family(folder: Path, config: Mapping[str, Any]) -> ModelFamily:
    if family := family_of(config):
        return family
    known = ", ".join(name for name, each in families().items() if each.files)
    raise Unusable(
        f"{folder / CONFIG_FILE} is of no known family ({known}). Install a package that adds its "
        "family, or name its own code in pipeline_cls and use the plugin host."
    )


def _model_type(folder: Path) -> str:
    try:
        return printable(str(read_config(folder).get("model_type", "")))
    except Unusable:
        return ""
