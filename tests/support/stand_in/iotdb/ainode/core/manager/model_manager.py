import shutil
from pathlib import Path
from types import SimpleNamespace

from ..config import AINodeDescriptor
from ..model.model_constants import ModelCategory, ModelStates
from ..model.model_info import ModelInfo

_OK = SimpleNamespace(code=200, message=None)


def _info(model_id, category, model_type="", state=ModelStates.ACTIVE):
    return ModelInfo(model_id=model_id, category=category, model_type=model_type, state=state)


class ModelManager:
    def __init__(self):
        root = Path(AINodeDescriptor().get_config().get_ain_models_dir())
        self._user_folder = root / "user_defined"
        built_in = ModelCategory.BUILTIN
        infos = [_info(name, built_in, "sktime") for name in ("arima", "stray")]
        infos.append(_info("toto", built_in, state=ModelStates.ACTIVATING))
        infos += [
            _info(folder.name, ModelCategory(folder.parent.name)) for folder in root.glob("*/*")
        ]
        self._models = {info.model_id: info for info in infos}

    def is_model_registered(self, model_id):
        return model_id in self._models

    def get_model_info(self, model_id):
        return self._models[model_id]

    def show_models(self, request):
        infos = self._models.items()
        return SimpleNamespace(
            modelIdList=list(self._models),
            modelTypeMap={name: info.model_type for name, info in infos},
            categoryMap={name: info.category.value for name, info in infos},
            stateMap={name: info.state.value for name, info in infos},
        )

    def register_model(self, request):
        shutil.copytree(request.uri.removeprefix("file://"), self._user_folder / request.modelId)
        self._models[request.modelId] = _info(request.modelId, ModelCategory.USER_DEFINED)
        return SimpleNamespace(status=_OK)

    def delete_model(self, request):
        shutil.rmtree(self._user_folder / request.modelId)
        del self._models[request.modelId]
        return _OK
