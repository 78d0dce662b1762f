"""Auton Lab's MOMENT, through stock AINode's pipeline."""

from ...batching.family import Download, ModelFamily
from .facts import MomentFacts

FAMILIES = (
    ModelFamily(
        name="moment",
        model_type="moment",
        facts=MomentFacts,
        recognises=lambda config: "transformer_backbone" in config,
        download=Download("AutonLab/MOMENT-1-large"),
    ),
)
