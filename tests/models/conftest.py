import functools

import pytest

from iotdb.ainode.core.inference.batching import Model, PackedBatcher
from iotdb.ainode.core.inference.engine.worker.worker import model_opener
from iotdb.ainode.core.inference.hosts.standalone.store import BuiltInStore


@pytest.fixture(scope="module")
def open_model(weights, tmp_path_factory):
    """As the standalone host opens it."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "builtin").mkdir()
    for name, source in weights.items():
        (folder / "builtin" / name).symlink_to(source)

    def opened(name, device="cpu") -> Model:
        spec = BuiltInStore(folder).spec(name)
        return model_opener(spec, device)(spec.readings[0])

    return opened


@pytest.fixture(scope="module")
def packed(open_model):
    return functools.cache(lambda name: PackedBatcher(open_model(name)))
