"""Run by an interpreter that has stock AINode, with none of our code.

stock_reference.py models   writes small random checkpoints into IOTDB_AINODE_HOME
stock_reference.py answers  answers home/requests.pickle, each request alone
"""

import importlib
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

HOME = Path(os.environ["IOTDB_AINODE_HOME"])
MODELS = HOME / "data/ainode/models"
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 8}
SMALL = {
    "moirai2": ("Moirai2", "model", {"d_model": 128, "d_ff": 64, "num_layers": 2}),
    "toto": (
        "Toto",
        "",
        {
            "embed_dim": 32,
            "num_layers": 3,
            "num_heads": 2,
            "mlp_hidden_dim": 48,
            "spacewise_first": False,
            "use_memory_efficient_attention": False,
        },
    ),
    "moment": ("Moment", "moment", {"d_model": 32, "t5_config": T5}),
}
USER_PIPELINE = """
from iotdb.ainode.core.inference.pipeline.basic_pipeline import ForecastPipeline


class Drift(ForecastPipeline):
    def __init__(self, model_info, **model_kwargs):
        self.model_info = model_info

    def forecast(self, inputs, output_length=96, slope="0.5", **options):
        import torch

        assert isinstance(slope, str)
        steps = float(slope) * torch.arange(output_length)
        return [item["targets"].nanmean(dim=1, keepdim=True) + steps for item in inputs]
"""


def stock(name):
    return importlib.import_module(f"iotdb.ainode.core.{name}")


def write_models():
    torch.manual_seed(0)
    for name, (prefix, saved_part, fields) in SMALL.items():
        config = getattr(stock(f"model.{name}.configuration_{name}"), f"{prefix}Config")(**fields)
        model = getattr(stock(f"model.{name}.modeling_{name}"), f"{prefix}ForPrediction")(config)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.03 * torch.randn_like(parameter))
        folder = MODELS / "builtin" / name
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(fields))
        state = model.get_submodule(saved_part).state_dict()
        save_file(
            {key: value.clone() for key, value in state.items()}, folder / "model.safetensors"
        )

    rule = {"ainode_batching": {"inputs": "left_pad_nan", "horizons": "prefix"}}
    for name, declared in ("drift", {}), ("drift_declared", rule):
        folder = MODELS / "user_defined" / name
        folder.mkdir(parents=True)
        (folder / "pipeline.py").write_text(USER_PIPELINE)
        (folder / "config.json").write_text(
            json.dumps({"pipeline_cls": "pipeline.Drift", **declared})
        )

    tuned = shutil.copytree(MODELS / "builtin/timer_xl", MODELS / "user_defined/tuned_timer")
    (tuned / "own.py").write_text(
        "from iotdb.ainode.core.model.timer_xl.configuration_timer import TimerConfig\n"
        "from iotdb.ainode.core.model.timer_xl.modeling_timer import TimerForPrediction\n"
        "from iotdb.ainode.core.model.timer_xl.pipeline_timer import TimerPipeline\n"
    )
    config = json.loads((tuned / "config.json").read_text())
    config["pipeline_cls"] = "own.TimerPipeline"
    config["auto_map"] = {
        "AutoConfig": "own.TimerConfig",
        "AutoModelForCausalLM": "own.TimerForPrediction",
    }
    # A second output head, which the remaining horizon chooses.
    config["output_token_lens"] = [96, 192]
    (tuned / "config.json").write_text(json.dumps(config))
    weights = importlib.import_module("safetensors.torch").load(
        (tuned / "model.safetensors").read_bytes()
    )
    weights["lm_heads.1.weight"] = 0.1 * torch.randn(192, config["hidden_size"])
    save_file(weights, tuned / "model.safetensors", metadata={"format": "pt"})


def write_answers():
    manager = stock("manager.model_manager").ModelManager()
    answers = []
    pipelines = {}
    load = stock("inference.pipeline.pipeline_loader").load_pipeline
    for model, series, horizon, options in pickle.loads((HOME / "requests.pickle").read_bytes()):
        info = manager.get_model_info(model)
        if model not in pipelines or info.model_type == "sktime":
            pipelines[model] = load(info, torch.device("cpu"))
        pipeline = pipelines[model]
        arguments = {"output_length": horizon, **options}
        torch.manual_seed(options.get("seed", 2021))
        np.random.seed(options.get("seed", 2021))
        inputs = pipeline.preprocess([{"targets": torch.tensor(series).float()}], **arguments)
        (answer,) = pipeline.postprocess(pipeline.forecast(inputs, **arguments), **arguments)
        answers.append(answer.double().numpy())
    (HOME / "answers.pickle").write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    {"models": write_models, "answers": write_answers}[sys.argv[1]]()
