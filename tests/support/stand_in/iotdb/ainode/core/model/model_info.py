from types import SimpleNamespace


class ModelInfo(SimpleNamespace):
    pipeline_cls = repo_id = auto_map = hub_mixin_cls = None
