"""`fleet_digest`, which uses all that a frame can carry. Neither client has code for it."""

import numpy as np

from iotdb.ainode.core.inference.api import Batch, InvalidRequest, Params
from iotdb.ainode.core.inference.api.call import Call
from iotdb.ainode.core.inference.fleet.request.columns import ColumnRoles
from iotdb.ainode.core.inference.fleet.request.function import Layout, Parameter
from iotdb.ainode.core.inference.wire.frame import NULL, Frame, Texts


class Digest:
    """Each reading above a level, with its note in capitals and each model's next value."""

    parameters = (
        Parameter("models", required=True),
        Parameter("above", "DOUBLE"),
        Parameter("strict", "BOOLEAN"),
    )

    def __init__(self, invocation, get_facts, max_horizon):
        roles = ColumnRoles(invocation)
        models = invocation.text("models").split(";")
        self.above = float(invocation.text("above", "0"))
        self.strict = invocation.text("strict").lower() == "true"
        outputs = [("at", "timestamp"), ("loud", "text"), ("size", "integer"), ("odd", "boolean")]
        outputs += [(f"by_{model}", "double") for model in models]
        doubles = roles.take_remaining_numbers()
        texts = [roles.names.index("note")]
        self.layout = Layout(roles.keys, roles.time, doubles, texts, outputs, 0, 1)
        self.empty_calls = [Call(Batch.empty(Params(model))) for model in models]

    def begin(self, rows):
        return 0, self.steps(rows)

    def steps(self, rows):
        (times,) = rows.integers
        (values,) = rows.doubles
        (texts,) = rows.texts
        notes = np.array(texts.values(), object).repeat(texts.counts)
        points = np.diff(rows.offsets)
        if self.strict and None in notes:
            raise InvalidRequest("A note is missing.")
        nexts = []
        horizons = [1] * rows.series
        for empty_call in self.empty_calls:
            params = empty_call.batch.params
            output = yield Call(Batch.from_arrays(params, rows.doubles, points, horizons))
            nexts.append(output.values[0].repeat(points))
        kept = values > self.above
        sizes = np.array([NULL if note is None else len(note) for note in notes], np.int64)
        integers = np.array([times, sizes, np.where(sizes == NULL, NULL, sizes % 2)])
        louds = Texts.from_runs([note and note.upper() for note in notes[kept]], [1] * kept.sum())
        offsets = np.append(0, np.cumsum(kept))[rows.offsets]
        return Frame(offsets, integers[:, kept], np.array(nexts)[:, kept], [louds]), {}


FUNCTION = Digest
