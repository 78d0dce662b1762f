import itertools

import numpy as np

from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.api.call import Call
from iotdb.ainode.core.inference.batching.registry import Strategy
from iotdb.ainode.core.inference.engine.tickets.intake import Intake
from iotdb.ainode.core.inference.engine.tickets.ticket import Ticket

from .settings import settings_from

_ids = itertools.count(1)
_settings = settings_from()


def validated(facts, model_id, series, horizon, **options):
    """The request as a batcher would get it, or its refusal raised."""
    texts = {name: str(value) for name, value in options.items()}
    ticket = Ticket(0, Call.single(model_id, np.atleast_2d(series), horizon, texts), None, 0)
    Intake(Strategy("exact", facts), True, _settings).screen(ticket)
    if isinstance(verdict := ticket.verdicts[0], InferenceError):
        raise verdict
    return ticket.batch.request(next(_ids))


def request_for(batcher, series, horizon, **options):
    return validated(batcher.model.facts, batcher.model.model_id, series, horizon, **options)
