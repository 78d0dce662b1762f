"""A library that fills in missing tensors at random must not be given the chance to answer."""

import json

import pytest
from safetensors.torch import load_file, save_file

from iotdb.ainode.core.inference.families.chronos2 import pipeline


@pytest.fixture
def small_chronos2(weights, tmp_path):
    from chronos.chronos2 import Chronos2Model
    from chronos.chronos2.config import Chronos2CoreConfig

    config = json.loads((weights["chronos2"] / "config.json").read_text())
    config |= {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 2}
    Chronos2Model(Chronos2CoreConfig(**config)).save_pretrained(tmp_path)
    return tmp_path


def test_a_checkpoint_that_lacks_a_tensor_is_refused_by_name(small_chronos2):
    file = small_chronos2 / "model.safetensors"
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    pipeline.open_pipeline("mine", "cpu", str(small_chronos2))

    name = "encoder.block.1.layer.2.mlp.wi.weight"
    del tensors[name]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ValueError, match=rf"lacks 1 of the model's \d+ tensors, such as {name}"):
        pipeline.open_pipeline("mine", "cpu", str(small_chronos2))
