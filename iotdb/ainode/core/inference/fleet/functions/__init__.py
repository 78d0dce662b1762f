"""The module or package `x` here is the function `fleet_x`. Its FUNCTION is a FleetFunction."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from ..request.function import FleetFunction


@functools.cache
def fleet_functions() -> Mapping[str, type[FleetFunction]]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {f"fleet_{n}": importlib.import_module(f"{__name__}.{n}").FUNCTION for n in names}
