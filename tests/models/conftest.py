import functools
import importlib

import pytest
import torch

from iotdb.ainode.core.inference.batching import Model, PackedBatcher
from iotdb.ainode.core.inference.families.chronos2 import rows as chronos2_rows
from iotdb.ainode.core.inference.families.sundial import sampler as sundial_sampler
from iotdb.ainode.core.inference.nn import decoder_inputs
from iotdb.ainode.core.inference.store.store import ModelStore
from iotdb.ainode.core.inference.worker.loading import model_opener
from support.small_models import brief_sundial, small_chronos2


@pytest.fixture(scope="module")
def open_model(weights, tmp_path_factory):
    """As the standalone host opens it."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "builtin").mkdir()
    for name, source in weights.items():
        (folder / "builtin" / name).symlink_to(source)

    def opened(name, device="cpu") -> Model:
        spec = ModelStore(folder).spec(name)
        return model_opener(spec, device)(spec.readings[0])

    return opened


@pytest.fixture(scope="module")
def packed(open_model):
    return functools.cache(lambda name: PackedBatcher(open_model(name)))


@pytest.fixture(scope="session")
def small(weights, tmp_path_factory):
    return {
        "chronos2": small_chronos2(weights["chronos2"], tmp_path_factory.mktemp("chronos2")),
        "timer_xl": weights["timer_xl"],
        "sundial": brief_sundial(tmp_path_factory.mktemp("sundial")),
    }


@pytest.fixture
def few_graphs(monkeypatch):
    """Real ones on a GPU, and recorded ones without."""
    for module in chronos2_rows, decoder_inputs:
        monkeypatch.setattr(module, "TOKEN_BUCKETS", (16, 48))
    monkeypatch.setattr(sundial_sampler, "_SERIES_BUCKETS", (1, 3))
    if not torch.cuda.is_available():
        importlib.import_module("support.recorded_graphs").install(monkeypatch)
