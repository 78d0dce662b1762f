"""The classic models, called in this process. The golden cases check these answers."""

import numpy as np

from iotdb.ainode.core.inference.api.batch import Batch
from iotdb.ainode.core.inference.api.call import Call
from iotdb.ainode.core.inference.batching.sampling import SeededPipeline
from iotdb.ainode.core.inference.engine.options import read_options
from iotdb.ainode.core.inference.engine.tickets.screening import check_values
from iotdb.ainode.core.inference.families.classic import FACTS
from iotdb.ainode.core.inference.families.classic.pipeline import ClassicPipeline

FORECASTERS = [
    "arima",
    "holtwinters",
    "exponential_smoothing",
    "naive_forecaster",
    "stl_forecaster",
]
DETECTORS = ["gaussian_hmm", "gmm_hmm", "stray"]
CLASSIC = [*FORECASTERS, *DETECTORS]


def admitted(model, options, series, quantiles=(), horizon=5):
    """Return the request as a worker would get it, or raise InvalidRequest."""
    facts = FACTS[model]
    texts = dict(pair.split("=") for pair in options.split())
    call = Call.single(model, np.atleast_2d(series), horizon, texts)
    params = read_options(call.with_params(quantiles=quantiles), facts, 1).params
    batch = Batch(params, call.batch.history, call.batch.future)
    request = batch.request(1)
    facts.check(request)
    check_values(batch, 0, facts)
    return request


def answer(request):
    return SeededPipeline(ClassicPipeline()).forecast([request])[0]


def answer_alone(model, series, horizon=1, quantiles=(), options=""):
    """Return a row of labels, or a row of forecasts and one for each quantile."""
    return answer(admitted(model, options, series, quantiles, horizon))
