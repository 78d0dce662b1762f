"""What the engine and the executors take for granted about a model's facts."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any

from ..api import ModelFacts
from ..nn.facts import ALL_STRATEGIES

_OUR_PACKAGE = __name__.rsplit(".", 2)[0]


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _is_size(value: Any) -> bool:
    return isinstance(value, Integral) and _is_positive(value)


def _all(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda each: isinstance(each, tuple | list) and bool(each) and all(map(test, each))


# By a field's name, or else by its type: (what it must be, the test).
_RULES: dict[object, tuple[str, Callable[[Any], bool]]] = {
    "min_points": ("a whole number, 0 or more", lambda value: value == 0 or _is_size(value)),
    "strategies": (f"one or more of {ALL_STRATEGIES}", _all(ALL_STRATEGIES.__contains__)),
    bool: ("True or False", lambda value: value in (True, False)),
    int: ("a whole number above 0", _is_size),
    float: ("a number above 0", _is_positive),
    tuple[int, ...]: ("one or more whole numbers above 0", _all(_is_size)),
    tuple[float, ...]: ("one or more numbers above 0", _all(_is_positive)),
}


def faults_of(facts: ModelFacts) -> Iterator[str]:
    """In every field that this project declares. Those that a user's subclass adds are its own."""
    for owner in reversed(type(facts).__mro__):
        if owner.__module__.startswith(_OUR_PACKAGE):
            for name, kind in inspect.get_annotations(owner, eval_str=True).items():
                rule = _RULES.get(name) or _RULES.get(kind)
                if rule and not rule[1](value := getattr(facts, name)):
                    yield f"{name} must be {rule[0]}, not {value!r}"
    if "packed" in facts.strategies and not getattr(facts, "executor", None):
        yield "strategies must not hold 'packed', since the family has no executor"
