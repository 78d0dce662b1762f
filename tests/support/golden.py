import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parent.parent / "data" / "golden"
WAVE = 20 + 5 * np.sin(np.arange(192) / 4) + np.cos(np.arange(192) / 1.7)


@dataclass(frozen=True)
class Case:
    series: np.ndarray
    expected: np.ndarray
    options: dict

    @property
    def horizon(self):
        return self.expected.shape[1]


def cases(model):
    with np.load(GOLDEN / model / "cases.npz") as saved:
        return [
            Case(
                saved[f"input_{n}"].astype(float),
                saved[f"expected_{n}"].astype(float),
                json.loads(str(saved[f"options_{n}"])),
            )
            for n in range(len(saved.files) // 3)
        ]


def assert_within_bound(series, answer, expected):
    """Assert the promised bound. It is written out again, to be independent of the product's."""
    series, answer, expected = map(np.atleast_2d, (series, answer, expected))
    assert answer.shape == expected.shape
    steps = np.spacing(np.nanmax(np.abs(series), axis=1).astype(np.float32))
    bound = 1e-4 * np.nanstd(series, axis=1) + 8 * steps
    error = np.abs(answer - expected).max(axis=1)
    assert (error <= bound).all(), (
        f"{series.shape} -> {answer.shape}: {max(error / bound):.3g} bounds"
    )
