"""The store of built-in and user-defined models, behind SHOW, CREATE and DROP MODEL."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from ..api import errors
from ..api.errors import InferenceError, printable
from ..api.limits import MAX_MODEL_ID_CHARS
from ..batching.family import CHECKPOINT_FILES, WEIGHTS_FILE, is_model_id
from .converting import as_checkpoint
from .downloads import Downloader, remove_partial_downloads
from .files import (
    ADAPTER_CONFIG,
    LacksTensors,
    Unusable,
    all_files,
    file_sha256,
    find_fault,
    read_config,
)
from .loaders import Loaders, WrongHost
from .reading import read_spec, refuse_other_format
from .spec import ModelSpec
from .user_folders import UserFolders, folder_from_uri

_log = logging.getLogger(__name__)

_NOT_FETCHED_YET = "inactive: Its first call, or LOAD MODEL, downloads it."
_MAX_REASON_CHARS = 2000


class ModelRow(NamedTuple):
    """A row of SHOW MODELS."""

    model_id: str
    model_type: str
    category: str
    state: str


class ModelStore:
    """Knows the models in stock AINode's folders, and whether each can be served.

    `register` and `delete` block, so they run on a thread, one at a time.
    """

    def __init__(self, models_folder: Path, loaders: Loaders | None = None) -> None:
        self._loaders = loaders or Loaders()
        self._built_in_root = models_folder / "builtin"
        self._user_folders = UserFolders(models_folder / "user_defined")
        self._user_model_ids = self._user_folders.model_ids()
        # Installing a family must not take a user's id.
        built_in = self._loaders.built_in_families()
        self._built_in = {
            name: family for name, family in built_in.items() if name not in self._user_model_ids
        }
        self._downloaders: dict[str, Downloader] = {}
        self._specs: dict[str, tuple[set[str], ModelSpec]] = {}
        """By model id: the names of the files in a user's folder, and the spec read from them."""

    def download_missing(self) -> None:
        """Start to download the built-in models in the background, as stock AINode does.

        From now on, a call that finds a file missing or damaged also starts a download.
        """
        self._user_folders.remove_leftovers()
        for model_id, family in self._built_in.items():
            remove_partial_downloads(self._folder(model_id))
            if self._loaders.weights_notice(model_id):
                try:
                    self.spec(model_id)
                except InferenceError as refusal:
                    _log.info("%s", refusal)
            elif family.download:
                # What this host cannot run is not fetched.
                with contextlib.suppress(Unusable):
                    self._loaders.loader_for_family(family)
                    self._downloaders[model_id] = Downloader(family, self._folder(model_id))
                    if not family.on_demand:
                        self._downloaders[model_id].start_if_damaged()

    def retry_download(self, model_id: str) -> None:
        """Retry the model's download at once, if it has failed."""
        if downloader := self._downloaders.get(model_id):
            downloader.retry_now()

    def has_model(self, model_id: str) -> bool:
        """Return whether there is a model with this id, even if it is inactive."""
        return model_id in self._built_in or model_id in self._user_model_ids

    def spec(self, model_id: str) -> ModelSpec:
        """Return a known model's spec. Raises InferenceError if it cannot be served now."""
        try:
            return self._cached_spec(model_id)
        except Unusable as fault:
            raise self._refusal(model_id, fault) from None

    def rows(self) -> list[ModelRow]:
        """Return the rows of SHOW MODELS, the built-in models first."""
        built_in = [
            ModelRow(name, family.model_type, "builtin", self._state(name))
            for name, family in self._built_in.items()
        ]
        return built_in + [
            ModelRow(name, _model_type(self._folder(name)), "user_defined", self._state(name))
            for name in sorted(self._user_model_ids)
        ]

    def register(self, model_id: str, uri: str) -> None:
        """Copy the folder at `uri` into the store as a new model. Raises InferenceError."""
        # The id becomes the name of a folder, which DROP MODEL deletes.
        if not is_model_id(model_id):
            raise errors.CreateRefused(
                f"Model id [{printable(model_id)}] must be 1 to {MAX_MODEL_ID_CHARS} "
                "letters, digits, underscores or hyphens."
            )
        # A folder that was put there by hand since the start is not overwritten either.
        if not self.has_model(model_id) and os.path.lexists(self._folder(model_id)):
            self._user_model_ids = self._user_model_ids | {model_id}
        if self.has_model(model_id):
            raise errors.ModelExists(f"Model {model_id} already exists")
        try:
            with self._user_folders.scratch() as scratch:
                folder = as_checkpoint(folder_from_uri(uri), self._base_folder, scratch)
                files = read_spec(model_id, folder, None, self._loaders).origin
                assert files
                self._user_folders.add(model_id, files)
        except (Unusable, OSError) as error:
            # The reason may quote names from the user's files.
            reason = printable(str(error), _MAX_REASON_CHARS)
            raise errors.CreateRefused(f"Model {model_id} cannot be created. {reason}") from None
        self._user_model_ids = self._user_model_ids | {model_id}
        _log.info("Created %s from %s", model_id, printable(uri, 500))

    def require_droppable(self, model_id: str) -> None:
        """Raise InferenceError unless this is a user's model."""
        if model_id in self._built_in:
            raise errors.DropRefused(f"Cannot delete built-in model: {model_id}")
        if model_id not in self._user_model_ids:
            raise errors.NothingToDrop(f"Model {printable(model_id)} does not exist")

    def delete(self, model_id: str) -> None:
        """Delete a user's model from the store. Raises InferenceError."""
        self.require_droppable(model_id)
        try:
            self._user_folders.remove(model_id)
        except OSError as error:
            raise errors.DropFailed(f"Model {model_id} cannot be dropped: {error}") from None
        self._user_model_ids = self._user_model_ids - {model_id}
        self._specs.pop(model_id, None)
        _log.info("Dropped %s", model_id)

    def _folder(self, model_id: str) -> Path:
        root = self._built_in_root if model_id in self._built_in else self._user_folders.root
        return root / model_id

    def _base_folder(self, name: str) -> Path:
        """Return the folder of the base model that an adapter names. Raises Unusable."""
        published = {
            family.download.repository: (model_id, family.download.sha256.get(WEIGHTS_FILE))
            for model_id, family in self._built_in.items()
            if family.download
        }
        model_id, digest = published.get(name, (name, None))
        if not self.has_model(model_id):
            if os.path.isabs(name) and os.path.isdir(name):
                return Path(name)
            if "transformers" in name.lower():
                refuse_other_format("The adapter's base is", name)
            raise Unusable(
                f"The adapter's base, '{printable(name, 300)}', is not known here. Set "
                f"base_model_name_or_path in {ADAPTER_CONFIG} to the id of a model on this AINode, "
                f"the full path of a folder on its machine, or one of {', '.join(published)}."
            )
        try:
            folder = self.spec(model_id).folder
        except InferenceError as error:
            raise Unusable(f"It needs its base. {error}") from None
        if digest and file_sha256(folder / WEIGHTS_FILE) != digest:
            raise Unusable(
                f"The adapter is for {name}, but {folder} holds other weights. "
                "Set base_model_name_or_path to the model that it was trained on."
            )
        return folder

    def _cached_spec(self, model_id: str) -> ModelSpec:
        """Return the model's spec, and read it again only if its files change. Raises Unusable."""
        folder = self._folder(model_id)
        family = self._built_in.get(model_id)
        # A user's own code may need any file in its folder, so a new one is a change too.
        names = set() if family else set(all_files(folder))
        if cached := self._specs.get(model_id):
            cached_names, spec = cached
            if names == cached_names and (spec.origin is None or spec.origin.is_current()):
                return spec
        spec = read_spec(model_id, folder, family, self._loaders)
        self._specs[model_id] = names, spec
        return spec

    def _state(self, model_id: str) -> str:
        """Return the model's state for SHOW MODELS."""
        try:
            self._cached_spec(model_id)
        except LacksTensors as fault:
            return f"inactive: {fault}"
        except Unusable as fault:
            if model_id in self._downloaders:
                return self._download_state(model_id)
            # Stock AINode shows a bare "inactive" for a built-in model that lacks its files.
            if model_id in self._built_in and not isinstance(fault, WrongHost):
                return "inactive"
            return f"inactive: {fault}"
        return "active"

    def _download_state(self, model_id: str) -> str:
        """Return the state of an unusable model that the node can download."""
        downloader = self._downloaders[model_id]
        if downloader.fetching:
            return "activating"
        awaits_first_use = self._built_in[model_id].on_demand and not downloader.failure
        if awaits_first_use and not has_checkpoint(self._folder(model_id)):
            return _NOT_FETCHED_YET
        return "inactive"

    def _refusal(self, model_id: str, fault: Unusable) -> InferenceError:
        """Return the error for a call to an unusable model, and start its download if any."""
        downloader = self._downloaders.get(model_id)
        if not (downloader and downloader.start_if_damaged()):
            notice = self._loaders.weights_notice(model_id) if model_id in self._built_in else ""
            return InferenceError(f"Model {model_id} is inactive. {fault} {notice}".rstrip())
        if downloader.failure:
            return InferenceError(
                f"Model {model_id} is inactive. {fault} Its download failed "
                f"({downloader.failure}) and is being retried; SHOW MODELS says when it is active."
            )
        return errors.Downloading(
            f"Model {model_id} is activating. {str(fault).partition('. ')[0]}, and is being "
            "downloaded; SHOW MODELS says when it is active."
        )


def has_checkpoint(folder: Path) -> bool:
    """Return whether the folder has a whole config.json and model.safetensors."""
    return find_fault(folder, CHECKPOINT_FILES) is None


def _model_type(folder: Path) -> str:
    try:
        return printable(str(read_config(folder).get("model_type", "")))
    except Unusable:
        return ""
