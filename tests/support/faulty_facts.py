"""Facts that break the engine at each point where it uses them."""

from dataclasses import dataclass

import numpy as np

from iotdb.ainode.core.inference.api import ModelFacts

from .rig import StubFacts


@dataclass(frozen=True)
class _RaisesOnAShape(ModelFacts):
    def points_read(self, points, options):
        raise KeyError("window")


@dataclass(frozen=True, kw_only=True)
class _CostsNothing(StubFacts):
    def passes(self, request):
        return (0,)


@dataclass(frozen=True)
class _KnowsNonsense(ModelFacts):
    def known_answer(self, request):
        return np.zeros((2, 3, 4))


@dataclass(frozen=True)
class _ReadsAnOptionThatCannotTravel(ModelFacts):
    def option_readers(self):
        return {"colour": lambda text: lambda: text}


@dataclass(frozen=True)
class _CannotTravel(ModelFacts):
    def __reduce__(self):
        raise TypeError("it holds a lock")


FAULTY = {
    "no bytes in a token": ModelFacts(token_bytes=0, strategies=("single",)),
    "no points in a patch": ModelFacts(patch_points=0),
    "no strategies": ModelFacts(strategies=None),
    "raises on a shape": _RaisesOnAShape(),
    "costs nothing": _CostsNothing(),
    "knows nonsense": _KnowsNonsense(),
    "an option that cannot travel": _ReadsAnOptionThatCannotTravel(),
    "cannot travel": _CannotTravel(),
}
