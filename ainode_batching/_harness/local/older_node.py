"""The standalone node for IoTDB's older release, which passes on only its own model ids."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from iotdb.ainode.core.inference.node.node import Node
from iotdb.ainode.core.inference.node.startup import read_settings, start_logging
from iotdb.ainode.core.inference.store.spec import ModelSpec
from iotdb.ainode.core.inference.store.store import ModelStore
from iotdb.ainode.core.inference.tuning.probe import probe

COMMAND = (sys.executable, "-m", f"{__package__}.older_node")
"""For LocalNode."""
CHRONOS2_ID = "_NaiveForecaster"
HORIZON = 96
"""The node's default: that release sends `outputLength` in a field that has since moved."""


class _Store(ModelStore):
    def knows(self, model_id: str) -> bool:
        return model_id == CHRONOS2_ID

    def spec(self, model_id: str) -> ModelSpec:
        return replace(super().spec("chronos2"), model_id=model_id)


def _serve() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--home", type=Path, required=True)
    settings = read_settings(parser.parse_args().home, probe())
    start_logging(None)
    Node(settings).run(_Store(settings.path("ain_models_dir")), in_cluster=True)


if __name__ == "__main__":
    _serve()
