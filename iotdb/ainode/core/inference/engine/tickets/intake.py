from __future__ import annotations

import functools
import logging
from collections.abc import Hashable
from dataclasses import replace
from itertools import repeat
from weakref import WeakValueDictionary

import numpy as np

from ...api import (
    Batch,
    Footprint,
    InferenceError,
    InvalidRequest,
    ModelFacts,
    Params,
    Ragged,
    Series,
)
from ...api.call import Call
from ...api.errors import describe
from ...api.plan import checked_footprint
from ...batching.pricing import SHAPES_KEPT, footprint_of_shape
from ...batching.registry import Strategy, find_batcher
from ...tuning import keys
from ...tuning.settings import Settings
from ..options import Options, read_options
from . import screening
from .ticket import Ticket, Verdict

_log = logging.getLogger(__name__)

_OPTIONS_KEPT = 256
_UNPRICED = Footprint(None, 1, (1,))
"""Stands in until the batcher has seen the series' values."""
_VALUE_HOOKS = "context", "check", "known_answer", "constant_targets"
_OUR_PACKAGE = ModelFacts.__module__.removesuffix("api.facts")


class Intake:
    """Checks and prices calls under one strategy.

    What depends only on a call's options, or on a series' shape, is worked out once. What depends
    on values is one pass over the call's array, unless the facts have a user's own rules for them.
    """

    def __init__(self, strategy: Strategy, extras: bool, settings: Settings) -> None:
        self._name = strategy.batcher
        self._batcher = find_batcher(strategy.batcher)
        self.facts = strategy.facts
        self.extras = extras
        self.takes_ranges = self._batcher.takes_ranges
        hooks = (getattr(self.facts, name) for name in _VALUE_HOOKS)
        self._has_user_rules = not all(hook.__module__.startswith(_OUR_PACKAGE) for hook in hooks)
        self._has_unpriced_shapes = False
        self._max_horizon = settings[keys.MAX_HORIZON]
        self._timeout_s = settings.timeout_s
        self._params: WeakValueDictionary[Hashable, Params] = WeakValueDictionary()
        self._read_options = functools.lru_cache(_OPTIONS_KEPT)(self._read_new_options)
        self._judge_shape = functools.lru_cache(SHAPES_KEPT)(self._judge_new_shape)

    def screen(self, ticket: Ticket) -> None:
        """Begins the ticket. Raises InferenceError for what is wrong with the whole call."""
        sent = ticket.call.batch
        asked = sent.params
        options = self._read_options(
            asked.model_id, asked.targets, asked.covariates, asked.quantiles, *asked.options.items()
        )
        history, verdicts = self._judge_shapes(sent, options.params)
        batch = Batch(options.params, history, sent.future)
        known: dict[int, Series] = {}
        if self._has_user_rules and verdicts:
            batch = self._apply_user_rules(ticket, batch, verdicts, known)
        else:
            for index in screening.suspects(batch, self.facts):
                series = batch.slice(index, index + 1)
                self._check_values(ticket, index, series, verdicts, known)
        if self._has_unpriced_shapes:
            self._price_one_by_one(ticket, batch, verdicts)
        ticket.begin(options, batch, verdicts, known)

    def _read_new_options(
        self,
        model_id: str,
        targets: int,
        covariates: int,
        quantiles: tuple[float, ...],
        *texts: tuple[str, str],
    ) -> Options:
        asked = Params(model_id, targets, covariates, dict(texts), quantiles=quantiles)
        options = read_options(Call(Batch.empty(asked)), self.facts, self._timeout_s)
        if (covariates or quantiles) and not self.extras:
            raise InvalidRequest(
                f"Model {model_id} runs under the {self._name} strategy, which failed its "
                "self-check on quantiles and covariates. See the node's log."
            )
        # One object for each meaning, so that shapes are priced once and steps group by identity.
        params = self._params.setdefault(options.params.key, options.params)
        return replace(options, params=params)

    def _judge_shapes(self, sent: Batch, params: Params) -> tuple[Ragged, list[Verdict]]:
        """What the model reads of each series, and the verdicts as far as the shapes decide."""
        history = sent.history
        if len(history.offsets) == 2:
            # The same as below, but without the lists, which would slow down every single call.
            count = history.offsets[1]
            horizon = sent.future.offsets[1]
            if not 1 <= horizon <= self._max_horizon:
                raise self._bad_horizon(horizon)
            count_read, verdict = self._judge_shape(params, count, horizon)
            return history if count_read == count else history.tails([count_read]), [verdict]
        points = history.lengths
        horizons = sent.future.lengths
        if horizons and not 1 <= (least := min(horizons)) <= self._max_horizon:
            raise self._bad_horizon(least)
        if len(set(points)) == len(set(horizons)) == 1:
            count_read, verdict = self._judge_shape(params, points[0], horizons[0])
            points_read = [count_read] * len(points)
            verdicts = [verdict] * len(points)
        else:
            shapes = list(map(self._judge_shape, repeat(params), points, horizons))
            points_read = [count for count, _ in shapes]
            verdicts = [verdict for _, verdict in shapes]
        return history if points_read == points else history.tails(points_read), verdicts

    def _judge_new_shape(self, params: Params, points: int, horizon: int) -> tuple[int, Verdict]:
        """How many points the model reads, and the verdict as far as the shape decides."""
        facts = self.facts
        if horizon > self._max_horizon:
            return points, self._bad_horizon(horizon)
        if points == 0:
            return points, InvalidRequest("Input is empty: it has no rows.")
        if points < facts.min_points:
            return points, InvalidRequest(
                f"Input length must be at least {facts.min_points} for model {params.model_id}, "
                f"but it is {points}."
            )
        if self._has_user_rules:
            self._has_unpriced_shapes = True
            return points, _UNPRICED
        points_read = facts.points_read(points, params.options)
        zeros = np.broadcast_to(0.0, (params.columns, points_read))
        try:
            facts.check(Batch.from_arrays(params, zeros, [points_read], [horizon]).request(0))
        except InvalidRequest as error:
            return points, error.with_traceback(None)
        footprint = footprint_of_shape(self._batcher, facts, params, points_read, horizon)
        if footprint is None:
            self._has_unpriced_shapes = True
        return points_read, footprint or _UNPRICED

    def _apply_user_rules(
        self, ticket: Ticket, batch: Batch, verdicts: list[Verdict], known: dict[int, Series]
    ) -> Batch:
        """Revises every verdict. Returns what the model reads of each series."""
        parts = batch.split([1] * len(batch))
        for index, series in enumerate(parts):
            if isinstance(verdicts[index], Footprint):
                try:
                    parts[index] = self._cut_to_context(series)
                except Exception as error:
                    verdicts[index] = error_for(batch.params.model_id, error)
            self._check_values(ticket, index, parts[index], verdicts, known)
        return Batch.concat(parts)

    def _cut_to_context(self, series: Batch) -> Batch:
        params = series.params
        targets = self.facts.context(series.values[: params.targets], params.options)
        points = targets.shape[1]
        past = series.values[params.targets :, -points:].reshape(params.covariates, points)
        return replace(series, history=Ragged.single(np.concatenate([targets, past])))

    def _check_values(
        self,
        ticket: Ticket,
        index: int,
        series: Batch,
        verdicts: list[Verdict],
        known: dict[int, Series],
    ) -> None:
        """Revises the verdict on one series, and notes what is known of its answer."""
        if not isinstance(verdicts[index], Footprint):
            return
        try:
            points_sent = ticket.call.batch.history[index].shape[1]
            skipped_rows = max(0, points_sent - series.values.shape[1])
            screening.check_values(series, skipped_rows, self.facts)
            if (answer := self._known_answer(series, ticket, index)) is not None:
                known[index] = answer
                if not np.isnan(answer).any():
                    verdicts[index] = None
        except Exception as error:
            verdicts[index] = error_for(series.params.model_id, error)

    def _known_answer(self, series: Batch, ticket: Ticket, index: int) -> Series | None:
        """With NaN for the targets that need the model, or None if all do."""
        facts = self.facts
        request = series.request(ticket.id + index)
        if self._has_user_rules:
            facts.check(request)
            if (answer := facts.known_answer(request)) is not None:
                answer = np.array(answer, np.float64)
                shape = series.answer_shape
                # A lone series may get any table, as a detector's does.
                if answer.ndim != 2 or (ticket.bulk and answer.shape != shape):
                    raise ValueError(f"a known answer has the shape {answer.shape}, not {shape}")
                return answer
        constants = facts.constant_targets(request.series, request.options)
        if np.isnan(constants).all():
            return None
        return np.tile(constants.repeat(1 + len(request.quantiles))[:, None], request.horizon)

    def _price_one_by_one(self, ticket: Ticket, batch: Batch, verdicts: list[Verdict]) -> None:
        for index, verdict in enumerate(verdicts):
            if verdict is _UNPRICED:
                try:
                    request = batch.request(ticket.id + index, index)
                    verdicts[index] = checked_footprint(
                        self._batcher.footprint(self.facts, request)
                    )
                except Exception as error:
                    verdicts[index] = error_for(batch.params.model_id, error)

    def _bad_horizon(self, horizon: int) -> InvalidRequest:
        # IoTDB's own tests match this text.
        return InvalidRequest(
            f"Attribute output_length expect value between 1 and {self._max_horizon}, "
            f"got {horizon} instead."
        )


def error_for(model_id: str, error: Exception) -> InferenceError:
    """What a caller is told. Any but our own errors come from faulty code, and are logged."""
    if isinstance(error, InferenceError):
        # The traceback would keep the input alive.
        return error.with_traceback(None)
    _log.error("Model %s failed", model_id, exc_info=error)
    return InferenceError(f"Model {model_id} failed: {describe(error)}")
