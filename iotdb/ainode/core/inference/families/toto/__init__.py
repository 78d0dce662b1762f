"""Toto."""

from .facts import FAMILIES

__all__ = ["FAMILIES"]
