from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...batching.family import Download, ModelFamily
from ...families.declared import DeclaredFacts
from ...store.store import Loader, ModelStore
from ...tuning.settings import Settings
from . import stock

_PIPELINES = f"{__package__}.pipelines"


class StockStore(ModelStore):
    """Also runs what needs stock AINode: its built-in pipelines, and the code in a user's folder.

    Stock's own ModelManager is not built. It trusts any file that exists, never retries a download,
    and leaves half a model behind when a CREATE fails.
    """

    def __init__(self, settings: Settings) -> None:
        self._config = stock.values_for_stock(settings)
        self._stocks = stock.module("model.model_info").BUILTIN_HF_TRANSFORMERS_MODEL_MAP
        super().__init__(settings.path("ain_models_dir"))

    def _built_in_families(self) -> Mapping[str, ModelFamily]:
        """With any that were added to this AINode's source."""
        known = super()._built_in_families()
        return {**known} | {
            name: ModelFamily(
                name=name,
                model_type=info.model_type,
                facts=DeclaredFacts,
                download=Download(info.repo_id),
            )
            for name, info in self._stocks.items()
            if name not in known
        }

    def _loader(self, family: ModelFamily) -> Loader:
        if family.name not in self._stocks:
            return super()._loader(family)
        return Loader(f"{_PIPELINES}:open_built_in", {"config": self._config, "name": family.name})

    def _loader_of_own_code(self, config: Mapping[str, Any]) -> Loader:
        info = {
            name: config.get(name, "") for name in ("model_type", "pipeline_cls", "hub_mixin_cls")
        }
        info["auto_map"] = config.get("auto_map")
        return Loader(f"{_PIPELINES}:open_own_code", {"config": self._config, "info": info})
