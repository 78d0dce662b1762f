import json
import os
import time
from pathlib import Path

from ...config import AINodeDescriptor

BLOCKS, CRASHES, RAISES = -1, -2, -3


class LastValuePipeline:
    """Repeats the last value plus an offset. Three last values make it misbehave."""

    def __init__(self, offset):
        self._offset = offset

    def preprocess(self, inputs, **options):
        return [item["targets"] for item in inputs]

    def forecast(self, inputs, output_length, **options):
        marks = [series[0, -1].item() for series in inputs]
        gate = Path(os.environ["IOTDB_AINODE_HOME"], "gate")
        if BLOCKS in marks:
            gate.touch()
            while gate.exists():
                time.sleep(0.01)
        if CRASHES in marks:
            os._exit(1)
        if RAISES in marks:
            raise ValueError("marked to raise")
        return [series[:, -1:].expand(-1, output_length) + self._offset for series in inputs]

    def postprocess(self, outputs, **options):
        return outputs


def load_pipeline(info, device):
    root = AINodeDescriptor().get_config().get_ain_models_dir()
    folder = Path(root, info.category.value, info.model_id)
    config = json.loads((folder / "config.json").read_text())
    if "chronos_config" in config:
        from iotdb.ainode.core.inference.families.chronos2.pipeline import open_pipeline

        return open_pipeline(info.model_id, str(device), str(folder))
    return LastValuePipeline(config.get("offset", 0))
