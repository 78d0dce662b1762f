"""Seeded series with nothing wrong in them, which no check of the data may refuse or change."""

import itertools

import numpy as np
import pandas as pd

STEPS = {"5min": 900, "h": 500, "D": 300}


def shapes(rows, season, random):
    """The values of each kind of ordinary series."""
    steps = np.arange(rows)
    wave = np.sin(2 * np.pi * steps / season)
    noise = random.normal(size=rows)
    kinds = {
        "wave": 50 + 10 * wave + noise,
        "rounded wave": np.round(20 + 3 * wave + 0.3 * noise, 1),
        "whole degrees": np.rint(20 + 3 * wave + 0.3 * noise),
        "noise": noise,
        "walk": 100 + np.cumsum(noise),
        "counts with zeros": random.poisson(1.3, rows).astype(float),
        "large counts": random.poisson(200 + 50 * wave).astype(float),
        "solar": (5 * wave + 0.2 * noise).clip(0),
        "on and off": (wave > 0).astype(float),
        "constant": np.full(rows, 7.0),
        "line": 10 + 0.5 * steps,
        "rising": 100 + 0.5 * steps + 0.05 * noise,
        "noisy rising": 100 + 0.2 * steps + 2 * wave + noise,
        "falling": 1000 - 0.5 * steps + 0.05 * noise,
        "growth": 100 * 1.004**steps,
    }
    for value in 85, 255, 999:
        around = np.rint(value * (1 + 0.1 * wave + 0.02 * noise))
        around[[rows // 3, -3, -1]] = value
        kinds[f"around {value}"] = around
        kinds[f"up to {value}"] = around.clip(max=value)
    return kinds


def good_series(seeds=(0,)):
    """Yields the name, the times and the values of each."""
    for seed, (step, rows), lost in itertools.product(seeds, STEPS.items(), [0, 10, 25, 40, 50]):
        random = np.random.default_rng([seed, rows, lost])
        times = pd.date_range("2025-05-05", periods=rows, freq=step)
        season = {"5min": 288, "h": 24, "D": 7}[step]
        for kind, values in shapes(rows, season, random).items():
            kept = random.random(rows) >= lost / 100
            yield f"{kind}, every {step}, {lost}% lost, seed {seed}", times[kept], values[kept]
