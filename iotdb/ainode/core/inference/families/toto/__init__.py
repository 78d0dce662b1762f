"""Datadog's Toto, through stock AINode's pipeline."""

from ...batching.family import Download, ModelFamily
from .facts import TotoFacts

FAMILIES = (
    ModelFamily(
        name="toto",
        model_type="toto",
        facts=TotoFacts,
        recognises=lambda config: "spacewise_every_n_layers" in config,
        download=Download("Datadog/Toto-Open-Base-1.0"),
    ),
)
