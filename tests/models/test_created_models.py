"""CREATE MODEL on what fine-tuning leaves: LoRA adapters, and weights in shards."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from iotdb.ainode.core.inference.api.errors import CreateRefused
from iotdb.ainode.core.inference.batching import PackedBatcher
from iotdb.ainode.core.inference.batching.registry import strategies_to_try
from iotdb.ainode.core.inference.store.store import ModelStore
from iotdb.ainode.core.inference.worker.loading import model_opener
from iotdb.ainode.core.inference.worker.running import run_together
from iotdb.ainode.core.inference.worker.selfcheck import select_strategy
from support.golden import GOLDEN, WAVE, assert_within_bound
from support.model_folders import cut, plain_copy
from support.requests import request_for

WEIGHTS, LAYER = "model.safetensors", "model.layers.0.self_attn.o_proj"
OTHER = "model.layers.1.self_attn.o_proj"


@pytest.fixture
def store(weights, tmp_path):
    (built_in := tmp_path / "models/builtin").mkdir(parents=True)
    for name, source in weights.items():
        (built_in / name).symlink_to(source)
    return ModelStore(built_in.parent)


def created(store, folder):
    store.register("mine", f"file://{folder}")
    return store.spec("mine")


def forecast(batcher):
    return run_together(batcher, [request_for(batcher, WAVE, 24)])[0]


def served_packed(spec):
    strategies = strategies_to_try(spec.candidate_facts, "auto")
    index, batcher, extras = select_strategy(strategies, model_opener(spec, "cpu"))
    assert strategies[index].packed and extras
    return batcher


@pytest.mark.filterwarnings("ignore")
def test_a_lora_folder_from_fit_serves_packed_and_equals_the_library(store, weights, tmp_path):
    from chronos import Chronos2Pipeline

    inputs = [torch.tensor(WAVE).float()]
    base = Chronos2Pipeline.from_pretrained(weights["chronos2"])
    steps = {"num_steps": 2, "batch_size": 2, "learning_rate": 1e-3, "report_to": "none"}
    base.fit(inputs, 16, finetune_mode="lora", output_dir=tmp_path, **steps)
    folder = tmp_path / "finetuned-ckpt"
    before, after = (
        pipeline.predict(inputs, 24)[0][:, 10].numpy()
        for pipeline in (base, Chronos2Pipeline.from_pretrained(folder))
    )
    assert abs(after - before).max() > 0.01 and not (folder / WEIGHTS).exists()
    # As it is when the base was loaded by name.
    edit(folder, base_model_name_or_path="amazon/chronos-2")
    assert_within_bound(WAVE, forecast(served_packed(created(store, folder))), after)


def test_bolt_in_another_size_in_bfloat16_shards(store, small, tmp_path):
    from chronos import ChronosBoltPipeline

    model = ChronosBoltPipeline.from_pretrained(small["chronos_bolt"]).model
    model.bfloat16().save_pretrained(folder := tmp_path / "saved", max_shard_size="50KB")
    assert len([*folder.glob("*.safetensors")]) > 2
    expected = ChronosBoltPipeline(model.float()).predict(torch.tensor(WAVE), 24)[:, 1].numpy()
    assert_within_bound(WAVE, forecast(served_packed(created(store, folder))), expected)

    cut(shard := min(folder.glob("*.safetensors")))
    with pytest.raises(CreateRefused, match=f"{shard.name} is cut short"):
        store.register("other", f"file://{folder}")
    (folder / f"{WEIGHTS}.index.json").write_text('{"weight_map": {"a": "../x.safetensors"}}')
    with pytest.raises(CreateRefused, match="files of its own folder"):
        store.register("other", f"file://{folder}")


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def adapter(folder, tensors=None, **changes):
    """Of rank 4, for the small Timer-XL."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 8}')
    edit(folder, **{"base_model_name_or_path": "timer_xl"} | changes)
    width = len(load_file(GOLDEN / "timer_xl" / WEIGHTS)[f"{LAYER}.weight"])
    defaults = {
        f"{LAYER}.lora_A.weight": torch.ones(4, width),
        f"{LAYER}.lora_B.weight": torch.ones(width, 4),
    }
    named = {f"base_model.model.{n}": tensor for n, tensor in (defaults | (tensors or {})).items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def test_rank_stabilised_lora_with_a_layer_trained_whole_on_a_base_in_a_folder(store, tmp_path):
    base = plain_copy(tmp_path / "base")
    expected = load_file(base / WEIGHTS)
    head = {"lm_heads.0.weight": 2 * expected["lm_heads.0.weight"]}
    folder = adapter(tmp_path / "lora", head, use_rslora=True, base_model_name_or_path=str(base))
    expected |= head | {f"{LAYER}.weight": expected[f"{LAYER}.weight"] + 4 * 8 / 4**0.5}
    spec = created(store, folder)
    torch.testing.assert_close(load_file(spec.folder / WEIGHTS), expected)
    assert forecast(PackedBatcher(model_opener(spec, "cpu")(spec.candidate_facts[0]))).shape == (
        1,
        24,
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/gone"}, "'/gone', is not known here.*amazon/chronos-2"),
        ({"base_model_name_or_path": None}, "is not known here"),
        ({"base_model_name_or_path": "timesfm"}, "needs its base. Model timesfm is inactive"),
        ({"use_dora": True}, "use_dora = True, and only plain LoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({"alpha_pattern": {"o_proj": 1}}, "alpha_pattern"),
        ({"peft_type": "IA3"}, "peft_type = IA3"),
        ({"lora_alpha": "8"}, "lora_alpha as a number"),
        ({"tensors": {f"{LAYER}.lora_A.weight": torch.ones(4, 3)}}, "does not fit its base"),
        ({"tensors": {f"{LAYER}.lora_B.weight": torch.ones(10**5, 4)}}, "which needs"),
        ({"tensors": {f"{LAYER}.lora_A.weight": torch.tensor(1.0)}}, "does not fit its base"),
        ({"tensors": {f"{OTHER}.lora_A.weight": torch.ones(4, 3)}}, f"lacks {OTHER}.lora_B"),
        ({"tensors": {f"{OTHER}.lora_B.weight": torch.ones(3, 4)}}, f"lacks {OTHER}.lora_A"),
        ({"tensors": {"a\0b": torch.ones(1)}}, r"a\\x00b, which its base does not have"),
        ({"tensors": {"shared.lora_embedding_A": torch.ones(4, 2)}}, "the embedding shared"),
        ({"target_modules": ["o_proj"]}, f"lacks the layer {OTHER}"),
        ({"target_modules": r".*\.o_proj"}, f"lacks the layer {OTHER}"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"modules_to_save": ["lm_heads"]}, "lacks lm_heads.0.weight"),
        ({"r": 8}, "has rank 4, but its config has r = 8"),
        ({"lora_alpha": float("nan")}, "lora_alpha as a number"),
        ({"lora_alpha": 1e39}, "not finite once the adapter is added"),
        ({"lora_bias": True}, f"lacks {LAYER}.lora_B.bias"),
        ({"tensors": {f"{LAYER}.lora_B.bias": torch.ones(3)}}, "has lora_bias, but"),
        (
            {"base_model_name_or_path": "google/timesfm-2.5-200m-transformers"},
            "timesfm in the Transformers format",
        ),
    ],
)
def test_an_adapter_that_cannot_be_merged_rightly_is_refused(changes, words, store, tmp_path):
    with pytest.raises(CreateRefused, match=words):
        created(store, adapter(tmp_path / "lora", **changes))
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["builtin"]


def test_an_adapter_with_nan_is_refused(store, tmp_path):
    file = adapter(tmp_path / "lora") / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors[f"base_model.model.{LAYER}.lora_B.weight"][0, 0] = torch.nan
    save_file(tensors, file)
    with pytest.raises(CreateRefused, match=r"lora_B\.weight holds NaN"):
        created(store, file.parent)


@pytest.mark.filterwarnings("ignore")
def test_lora_with_a_bias_on_some_layers_equals_pefts_merge(store, small, tmp_path):
    from chronos import ChronosBoltPipeline
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=2,
        lora_bias=True,
        init_lora_weights=False,
        target_modules=["hidden_layer", "output_layer"],
        exclude_modules=["input_patch_embedding.output_layer"],
        modules_to_save=["residual_layer"],
    )
    bolt = ChronosBoltPipeline.from_pretrained(small["chronos_bolt"]).model
    # peft asks for this, and transformers 5 no longer finds it by itself.
    bolt.get_input_embeddings = lambda: bolt.shared
    tuned = get_peft_model(bolt, config)
    tuned.save_pretrained(tmp_path / "lora")
    edit(tmp_path / "lora", base_model_name_or_path=str(small["chronos_bolt"]))
    merged = load_file(created(store, tmp_path / "lora").folder / WEIGHTS)
    expected = tuned.merge_and_unload().state_dict()
    biases = [name for name in expected if name.endswith("_layer.bias")]
    assert len(biases) == 6
    for name in {*biases, *(expected.keys() & merged.keys())}:
        torch.testing.assert_close(merged[name], expected[name])


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ({"x": "a.safetensors", "y": "b.safetensors"}, "tensor x is in .* and in another shard"),
        ({"x": "a.safetensors", "z": "a.safetensors"}, "lists the tensor z, but no shard"),
        ({"x": "a\0.safetensors"}, "files of its own folder"),
    ],
)
def test_shards_that_do_not_agree_with_their_index_are_refused(index, words, store, tmp_path):
    folder = plain_copy(tmp_path / "saved")
    (folder / WEIGHTS).unlink()
    save_file({"x": torch.ones(1)}, folder / "a.safetensors")
    save_file({"x": torch.zeros(1), "y": torch.ones(1)}, folder / "b.safetensors")
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": index}))
    with pytest.raises(CreateRefused, match=words):
        created(store, folder)


def test_timesfm_in_the_transformers_format_is_refused_by_name(store, tmp_path):
    with pytest.raises(CreateRefused, match="timesfm in the Transformers format"):
        created(store, plain_copy(tmp_path / "saved", model_type="timesfm2_5"))


def test_an_adapter_of_a_published_model_is_not_merged_into_other_weights(small, tmp_path):
    (tmp_path / "builtin").mkdir()
    (tmp_path / "builtin/chronos2").symlink_to(small["chronos2"])
    folder = adapter(tmp_path / "lora", base_model_name_or_path="amazon/chronos-2")
    with pytest.raises(CreateRefused, match="holds other weights"):
        created(ModelStore(tmp_path), folder)
