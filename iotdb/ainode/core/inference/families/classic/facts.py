"""What the classic forecasters and detectors have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from ...api import InvalidRequest, Request, Series
from ...api.facts import FittedFacts, reads_only_shape
from ...api.limits import MAX_POINTS
from ...api.options import Reader

Options: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ClassicFacts(FittedFacts):
    """A classic forecaster or detector, which is fitted anew for each request."""

    fit_function: ClassVar[str]
    """`module:function` in `fits/`. It takes a request, and returns its answer."""
    fits_whole_arrays: ClassVar[bool] = False
    """Whether that function takes many series at once, as the targets of one request."""
    readers: ClassVar[Mapping[str, Reader]] = {}
    """The reader of each of the model's options."""

    patch_points: int = 1
    univariate: bool = True
    strategies: tuple[str, ...] = ("single",)

    def conflict(self, options: Options) -> str | None:
        """Return why these options do not go together, or None if they do."""
        return None

    def min_rows(self, request: Request) -> int:
        """Return the fewest rows that can be fitted."""
        return 2

    def max_rows(self, options: Options) -> int:
        """Return the most rows to accept. More would take over 1 GiB, or most of the timeout."""
        return MAX_POINTS

    def check_values(self, series: Series, options: Options) -> None:
        """Raise ValueError, in the worker, for values that cannot be fitted."""

    def option_readers(self) -> Mapping[str, Reader]:
        return self.readers

    def check_options(self, options: Options) -> None:
        if conflict := self.conflict(options):
            raise InvalidRequest(conflict)

    @reads_only_shape
    def check(self, request: Request) -> None:
        minimum = self.min_rows(request)
        maximum = self.max_rows(request.options)
        if minimum <= request.points <= maximum:
            return
        bound = f"at least {minimum}" if request.points < minimum else f"at most {maximum}"
        condition = " with these options" if request.options else ""
        raise InvalidRequest(
            f"Input length must be {bound} for model {request.model_id}{condition}, "
            f"but it is {request.points}."
        )

    def passes(self, request: Request) -> tuple[int, ...]:
        return (1,)
