"""The types that all other packages share. Nothing here imports torch.

The names exported here are public. Custom schedulers, batchers and model families build on them.
"""

from .batch import Batch, Params
from .errors import InferenceError, InvalidRequest
from .facts import ModelFacts
from .options import Reader, flag, one_of, whole_number
from .plan import Capacity, Footprint, Job, Plan, Policy, Trigger, Wait
from .ragged import Ragged
from .request import Priority, Request, Series

__all__ = [
    "Batch",
    "Capacity",
    "Footprint",
    "InferenceError",
    "InvalidRequest",
    "Job",
    "ModelFacts",
    "Params",
    "Plan",
    "Policy",
    "Priority",
    "Ragged",
    "Reader",
    "Request",
    "Series",
    "Trigger",
    "Wait",
    "flag",
    "one_of",
    "whole_number",
]
