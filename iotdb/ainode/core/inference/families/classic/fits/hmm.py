"""Labels each row with its state in a hidden Markov model."""

from __future__ import annotations

import logging

import numpy as np
from hmmlearn.hmm import GMMHMM, GaussianHMM

from ....api import Request, Series

# hmmlearn logs each fit that does not converge, but the line would not say for which request.
logging.getLogger("hmmlearn").setLevel(logging.ERROR)


def label_by_gaussians(request: Request) -> Series:
    """Fit a model that has one Gaussian in each state."""
    return _states(GaussianHMM(**request.options), request)


def label_by_mixtures(request: Request) -> Series:
    """Fit a model that has a mixture of Gaussians in each state."""
    return _states(GMMHMM(**request.options), request)


def _states(model: GaussianHMM | GMMHMM, request: Request) -> Series:
    column = request.series.T
    return model.fit(column).predict(column).astype(np.float64)[None]
