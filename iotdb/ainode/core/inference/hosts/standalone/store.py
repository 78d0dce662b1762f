from __future__ import annotations

import logging
import shutil
import threading
from pathlib import Path

from ...api.errors import CreateRefused, DropRefused, UnknownModel, describe
from ...batching.families import families, our_families
from ...engine.messages import ModelSpec
from ..rpc.structs import Status
from ..store import (
    ModelRow,
    ModelStore,
    has_checkpoint,
    inspect_folder,
    not_ready,
    row_without_files,
    spec_without_files,
)

_log = logging.getLogger(__name__)

MODELS = {
    name: (family.model_type, family.download.repository)
    for name, family in our_families().items()
    if family.download and (family.pipeline or family.executor)
}


class BuiltInStore(ModelStore):
    """The three models that we have executors for, in stock AINode's folders."""

    def __init__(self, models_folder: Path) -> None:
        self._folders = {model_id: models_folder / "builtin" / model_id for model_id in MODELS}
        self._downloading: set[str] = set()
        self._models_folder = models_folder
        self._fileless = {name: each for name, each in families().items() if not each.files}

    def download_missing(self) -> None:
        """In the background, as stock AINode does at start."""
        for model_id, folder in self._folders.items():
            if not has_checkpoint(folder):
                self._downloading.add(model_id)
                threading.Thread(target=self._download, args=[model_id], daemon=True).start()

    def knows(self, model_id: str) -> bool:
        return model_id in MODELS or model_id in self._fileless

    def spec(self, model_id: str) -> ModelSpec:
        family, folder = families()[model_id], self._models_folder / "builtin" / model_id
        if not family.files:
            return spec_without_files(family, folder)
        if (state := self._state(model_id)) != "active":
            raise not_ready(model_id, state, folder)
        loader = None if family.missing_modules() else family.pipeline
        readings, weight_bytes = inspect_folder(model_id, folder, True, loader is not None)
        return ModelSpec(model_id, folder, readings, weight_bytes, loader, {"folder": str(folder)})

    def rows(self) -> list[ModelRow]:
        return [
            ModelRow(name, kind, "builtin", self._state(name)) for name, (kind, _) in MODELS.items()
        ] + [*map(row_without_files, self._fileless.values())]

    def register(self, model_id: str, uri: str) -> Status:
        raise CreateRefused(
            "The standalone node serves only chronos2, timer_xl and sundial. "
            "Run it as a plugin of stock AINode to create models."
        )

    def delete(self, model_id: str) -> Status:
        if self.knows(model_id):
            raise DropRefused(f"Cannot delete built-in model: {model_id}")
        raise UnknownModel(model_id)

    def _state(self, model_id: str) -> str:
        if model_id in self._downloading:
            return "activating"
        return "active" if has_checkpoint(self._folders[model_id]) else "inactive"

    def _download(self, model_id: str) -> None:
        try:
            _log.info("Downloading %s from %s", model_id, MODELS[model_id][1])
            download(model_id, self._folders[model_id])
            _log.info("%s is downloaded", model_id)
        except Exception as error:
            _log.warning("%s is inactive, as its download failed: %s", model_id, describe(error))
        finally:
            self._downloading.remove(model_id)


def download(model_id: str, folder: Path) -> None:
    """A file appears only when it is whole. One in the Hugging Face cache is not fetched again."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = MODELS[model_id][1]
    for name in ("model.safetensors", "config.json"):
        if (folder / name).is_file():
            continue
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cached, folder / f"{name}.tmp").replace(folder / name)
        else:
            hf_hub_download(repository, name, local_dir=folder)
