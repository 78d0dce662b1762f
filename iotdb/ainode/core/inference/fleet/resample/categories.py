"""Text covariates as numbers, encoded as their models' makers do, from each window's past."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts
from ...wire.frame import Texts

_NULL = 2**24
"""It is a category of its own, and the last. A frame has fewer texts."""


def numbered(texts: Texts) -> Series:
    """Each row's category, as its place in the order of the texts."""
    values = texts.values()
    places = {text: n for n, text in enumerate(sorted({*values} - {None}, key=str))}
    return np.array([places.get(text, _NULL) for text in values], float).repeat(texts.counts)


def encode(past: Series, future: Series, targets: Series, points: Counts, horizons: Counts) -> None:
    """In place, for windows side by side.

    A category becomes the smoothed mean of a lone target in it. With several targets it becomes
    its rank. A NULL in the future is unknown, unless the past has some too.
    """
    windows = np.arange(len(points))
    owners, later_owners = windows.repeat(points), windows.repeat(horizons)
    seen, ahead = ~np.isnan(past), ~np.isnan(future)
    keys, places = np.unique(owners[seen] * 2.0 * _NULL + past[seen], return_inverse=True)
    key_owners = (keys // (2 * _NULL)).astype(np.int64)
    if len(targets) == 1:
        known = ~np.isnan(targets[0])
        values = np.where(known, targets[0], 0)
        unseen = np.bincount(owners, values) / np.bincount(owners, known)
        sums, counts = (
            np.bincount(places, weights[seen], len(keys)) for weights in (values, known)
        )
        codes = (unseen[key_owners] + sums) / (1 + counts)
    else:
        unseen, codes = (
            np.full(len(points), np.nan),
            np.arange(len(keys)) - key_owners.searchsorted(key_owners),
        )
    past[seen] = codes[places]
    wanted = later_owners[ahead] * 2.0 * _NULL + future[ahead]
    at = keys.searchsorted(wanted)
    others = np.where(future[ahead] == _NULL, np.nan, unseen[later_owners[ahead]])
    future[ahead] = np.where(np.append(keys, -1)[at] == wanted, np.append(codes, 0)[at], others)
