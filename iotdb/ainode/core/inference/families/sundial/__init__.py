"""THUML's Sundial: a causal decoder whose head draws samples by flow matching."""

from ...batching.family import Download, ModelFamily
from .facts import SundialFacts

FAMILIES = (
    ModelFamily(
        name="sundial",
        model_type="sundial",
        facts=SundialFacts,
        download=Download("thuml/sundial-base-128m"),
        executor=f"{__name__}.executor:Sundial",
    ),
)
