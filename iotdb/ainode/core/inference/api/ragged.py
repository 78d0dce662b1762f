"""Array operations on sequences of unequal length that lie side by side."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Counts: TypeAlias = npt.NDArray[np.int64]
Flags: TypeAlias = npt.NDArray[np.bool_]


def starts_of(lengths: Counts) -> Counts:
    return np.cumsum(lengths) - lengths


def spans(starts: Counts | int, lengths: Counts) -> Counts:
    """The indices start, start + 1, ... of each sequence in turn."""
    indices = np.repeat(starts - starts_of(lengths), lengths)
    indices += np.arange(len(indices))
    return indices
