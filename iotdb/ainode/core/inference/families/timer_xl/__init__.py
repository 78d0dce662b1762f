"""THUML's Timer-XL: a causal decoder with a linear head for each output length."""

from ...batching.family import Download, ModelFamily
from .facts import TimerFacts

FAMILIES = (
    ModelFamily(
        name="timer_xl",
        model_type="timer",
        facts=TimerFacts,
        download=Download("thuml/timer-base-84m"),
        executor=f"{__name__}.executor:TimerXl",
    ),
)
