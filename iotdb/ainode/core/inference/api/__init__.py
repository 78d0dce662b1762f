"""The words that every other package shares. Nothing here imports torch."""

from .errors import InferenceError, InvalidRequest
from .facts import ModelFacts
from .plan import Capacity, Footprint, Job, Plan, Policy, Trigger, Wait
from .request import Priority, Request, Series

__all__ = [
    "Capacity",
    "Footprint",
    "InferenceError",
    "InvalidRequest",
    "Job",
    "ModelFacts",
    "Plan",
    "Policy",
    "Priority",
    "Request",
    "Series",
    "Trigger",
    "Wait",
]
