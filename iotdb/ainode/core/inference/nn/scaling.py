"""From flat values to scaled patches, on the device and in float64."""

from __future__ import annotations

import torch
from torch import Tensor

from .launch import Inputs

TOKEN_ARRAYS = "ends", "counts", "rows", "positions"
"""For each token: where its values end, how many it has, its row, and its place in that row."""
TOKEN_BUCKETS = 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096


def cut_patches(inputs: Inputs, patch: int) -> Tensor:
    """[tokens, patch], filled up on the left with NaN."""
    back = torch.arange(-patch, 0, device=inputs["ends"].device)
    values = inputs["values"][(inputs["ends"][:, None] + back).clamp_(min=0)]
    return values.masked_fill_(back < -inputs["counts"][:, None], torch.nan)


def moments(patches: Tensor, rows: Tensor, row_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's count, mean, and sum of squared distances from the mean. NaN is no value."""

    def sums(values: Tensor) -> Tensor:
        return values.new_zeros(row_count).index_add_(0, rows, values.nansum(dim=1))

    count = sums((~patches.isnan()).double())
    divisor = count.clamp(min=1)
    rough = sums(patches) / divisor
    # A rounded mean would leave a constant with a spread, and the scaling would blow it up.
    mean = rough + sums(patches - rough[rows, None]) / divisor
    return count, mean, sums((patches - mean[rows, None]).square_())
