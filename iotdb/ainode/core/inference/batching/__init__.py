"""How requests share a forward pass. Importing this does not import torch; running a step does."""

from .base import Batcher, Model, Pipeline
from .family import Download, ModelFamily
from .packed import PackedBatcher
from .through_pipeline import ExactBatcher, PaddedBatcher

__all__ = [
    "Batcher",
    "Download",
    "ExactBatcher",
    "Model",
    "ModelFamily",
    "PackedBatcher",
    "PaddedBatcher",
    "Pipeline",
]
