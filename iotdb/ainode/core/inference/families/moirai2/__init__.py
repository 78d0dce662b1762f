"""Salesforce's Moirai 2, through stock AINode's pipeline."""

from ...batching.family import Download, ModelFamily
from .facts import Moirai2Facts

FAMILIES = (
    ModelFamily(
        name="moirai2",
        model_type="moirai",
        facts=Moirai2Facts,
        recognises=lambda config: "num_predict_token" in config,
        download=Download("Salesforce/moirai-2.0-R-small"),
    ),
)
