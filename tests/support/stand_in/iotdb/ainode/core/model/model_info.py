from types import SimpleNamespace

from .model_constants import ModelCategory


class ModelInfo(SimpleNamespace):
    pipeline_cls = repo_id = auto_map = hub_mixin_cls = None


BUILTIN_HF_TRANSFORMERS_MODEL_MAP = {
    name: ModelInfo(model_id=name, category=ModelCategory.BUILTIN)
    for name in ("chronos2", "timer_xl", "sundial", "moirai2", "toto", "moment")
}
