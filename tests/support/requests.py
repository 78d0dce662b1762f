import itertools

import numpy as np

from iotdb.ainode.core.inference.engine.validation import Call, validate

_ids = itertools.count(1)


def request_for(batcher, series, horizon, **options):
    texts = {name: str(value) for name, value in options.items()}
    call = Call(batcher.model.model_id, np.atleast_2d(series), horizon, texts)
    return validate(call, batcher.model.facts, next(_ids), 2880)
