from __future__ import annotations

from types import SimpleNamespace

from ...batching.families import families
from ...engine.messages import ModelSpec
from ...tuning.settings import Settings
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
from . import stock

_LOADER = f"{__package__}.pipelines:open_pipeline"
_INFO_FIELDS = ("model_type", "pipeline_cls", "repo_id", "auto_map", "hub_mixin_cls")


class StockStore(ModelStore):
    """Stock AINode's own model store, which downloads the built-in models in the background."""

    def __init__(self, settings: Settings) -> None:
        self._manager = stock.module("manager.model_manager").ModelManager()
        self._models_folder = settings.path("ain_models_dir")
        self._config = stock.values_for_stock(settings)
        self._fileless = {name: each for name, each in families().items() if not each.files}

    def knows(self, model_id: str) -> bool:
        return model_id in self._fileless or self._manager.is_model_registered(model_id)

    def spec(self, model_id: str) -> ModelSpec:
        if family := self._fileless.get(model_id):
            return spec_without_files(family, self._models_folder / "builtin" / model_id)
        info = self._manager.get_model_info(model_id)
        category, state = info.category.value, info.state.value
        folder = self._models_folder / category / model_id
        described = {name: getattr(info, name) for name in _INFO_FIELDS} | {"category": category}
        arguments = {"config": self._config, "info": described}
        # A model whose files are in place may still wait its turn behind another's download.
        if state == "dropping" or (state != "active" and not has_checkpoint(folder)):
            raise not_ready(model_id, state, folder)
        readings, weight_bytes = inspect_folder(model_id, folder, category == "builtin", True)
        return ModelSpec(model_id, folder, readings, weight_bytes, _LOADER, arguments)

    def rows(self) -> list[ModelRow]:
        shown = self._manager.show_models(SimpleNamespace(modelId=None))
        return [
            ModelRow(name, shown.modelTypeMap[name], shown.categoryMap[name], shown.stateMap[name])
            for name in shown.modelIdList
            if name not in self._fileless
        ] + [*map(row_without_files, self._fileless.values())]

    def register(self, model_id: str, uri: str) -> Status:
        status = self._manager.register_model(SimpleNamespace(modelId=model_id, uri=uri)).status
        return Status(status.code, status.message)

    def delete(self, model_id: str) -> Status:
        status = self._manager.delete_model(SimpleNamespace(modelId=model_id))
        return Status(status.code, status.message)
