"""Amazon's Chronos-2."""

from .facts import FAMILIES

__all__ = ["FAMILIES"]
