"""Validates incoming calls, and estimates the cost of each series."""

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

_OPTION_SETS_CACHED = 256
_UNPRICED = Footprint(None, 1, (1,))
"""A placeholder for a footprint that the batcher can give only from the series' values."""
# The methods of ModelFacts that see a series' values. If a family overrides one, it is called for
# every series. With the defaults, only the series from `find_suspects` need checking.
_VALUE_HOOKS = ("context", "check", "known_answer", "constant_targets")


class Intake:
    """Validates calls, and prices each series (finds its footprint) under one strategy.

    What depends only on a call's options, or on a series' shape, is computed once and cached. What
    depends on values takes one pass over the call's array, unless the facts must see each
    series.
    """

    def __init__(self, strategy: Strategy, takes_extras: bool, settings: Settings) -> None:
        self._strategy_name = strategy.batcher
        self._batcher = find_batcher(strategy.batcher)
        self.facts = strategy.facts
        self._takes_extras = takes_extras
        """Whether the strategy may be given quantiles and covariates."""
        self.takes_ranges = self._batcher.takes_ranges
        self.is_packed = strategy.packed
        self._has_value_hooks = _overrides_a_value_hook(self.facts)
        self._has_unpriced_shapes = False
        self._max_horizon = settings[keys.MAX_HORIZON]
        self._timeout_s = settings.timeout_s
        self._params: WeakValueDictionary[Hashable, Params] = WeakValueDictionary()
        self._read_options = functools.lru_cache(_OPTION_SETS_CACHED)(self._read_options_uncached)
        self._judge_shape = functools.lru_cache(SHAPES_KEPT)(self._judge_shape_uncached)

    def screen(self, ticket: Ticket) -> None:
        """Give each of the ticket's series a verdict, and begin the ticket with them.

        Raises InferenceError for a fault of the whole call.
        """
        sent_batch = ticket.call.batch
        params = sent_batch.params
        options = self._read_options(
            params.model_id,
            params.targets,
            params.covariates,
            params.quantiles,
            *params.options.items(),
        )
        history, verdicts = self._judge_shapes(sent_batch, options.params)
        batch = Batch(options.params, history, sent_batch.future)
        known_answers: dict[int, Series] = {}
        if self._has_value_hooks and verdicts:
            batch = self._apply_value_hooks(ticket, batch, verdicts, known_answers)
        else:
            for index in screening.find_suspects(batch, self.facts):
                series = batch.slice(index, index + 1)
                self._check_values(ticket, index, series, verdicts, known_answers)
        if self._has_unpriced_shapes:
            self._price_one_by_one(ticket, batch, verdicts)
        ticket.begin(options, batch, verdicts, known_answers)

    def _read_options_uncached(
        self,
        model_id: str,
        targets: int,
        covariates: int,
        quantiles: tuple[float, ...],
        *option_items: tuple[str, str],
    ) -> Options:
        raw_params = Params(model_id, targets, covariates, dict(option_items), quantiles=quantiles)
        options = read_options(Call(Batch.empty(raw_params)), self.facts, self._timeout_s)
        if (covariates or quantiles) and not self._takes_extras:
            raise InvalidRequest(
                f"Model {model_id} runs under the {self._strategy_name} strategy, which failed its "
                "self-check on quantiles and covariates. Leave them out, or see the node's log "
                "for the cause."
            )
        # Equal parameters share one object, since the shape cache and steps compare by identity.
        params = self._params.setdefault(options.params.key, options.params)
        return replace(options, params=params)

    def _judge_shapes(self, batch: Batch, params: Params) -> tuple[Ragged, list[Verdict]]:
        """Return the input that the model reads, and each series' verdict from its shape alone."""
        history = batch.history
        if len(history.offsets) == 2:
            # This is the code below without its lists, which would slow down calls of one series.
            count = history.offsets[1]
            horizon = batch.future.offsets[1]
            if not 1 <= horizon <= self._max_horizon:
                raise self._bad_horizon(horizon)
            count_read, verdict = self._judge_shape(params, count, horizon)
            return history if count_read == count else history.tails([count_read]), [verdict]
        points = history.lengths
        horizons = batch.future.lengths
        shortest_horizon = min(horizons, default=1)
        if not 1 <= shortest_horizon <= self._max_horizon:
            raise self._bad_horizon(shortest_horizon)
        if len(set(points)) == len(set(horizons)) == 1:
            count_read, verdict = self._judge_shape(params, points[0], horizons[0])
            points_read = [count_read] * len(points)
            verdicts = [verdict] * len(points)
        else:
            shapes = list(map(self._judge_shape, repeat(params), points, horizons))
            points_read = [count for count, _ in shapes]
            verdicts = [verdict for _, verdict in shapes]
        return history if points_read == points else history.tails(points_read), verdicts

    def _judge_shape_uncached(
        self, params: Params, points: int, horizon: int
    ) -> tuple[int, Verdict]:
        """Return how many points the model reads of a series of this shape, and its verdict."""
        facts = self.facts
        if horizon > self._max_horizon:
            return points, self._bad_horizon(horizon)
        if points == 0:
            return points, InvalidRequest("Input is empty: it has no rows. Select at least one.")
        if points < facts.min_points:
            return points, InvalidRequest(
                f"Input length must be at least {facts.min_points} for model {params.model_id}, "
                f"but it is {points}."
            )
        if self._has_value_hooks:
            self._has_unpriced_shapes = True
            return points, _UNPRICED
        points_read = facts.points_read(points, params.options)
        zeros = np.broadcast_to(0.0, (params.columns, points_read))
        try:
            # This `check` reads only the shape, so zeros can stand in for the values.
            placeholder = Batch.from_arrays(params, zeros, [points_read], [horizon])
            facts.check(placeholder.request(0))
        except InvalidRequest as error:
            return points, error.with_traceback(None)
        footprint = footprint_of_shape(self._batcher, facts, params, points_read, horizon)
        if footprint is None:
            self._has_unpriced_shapes = True
        return points_read, footprint or _UNPRICED

    def _apply_value_hooks(
        self,
        ticket: Ticket,
        batch: Batch,
        verdicts: list[Verdict],
        known_answers: dict[int, Series],
    ) -> Batch:
        """Run the facts' hooks on every series and revise its verdict. Return the input to use."""
        parts = batch.split([1] * len(batch))
        for index, series in enumerate(parts):
            if isinstance(verdicts[index], Footprint):
                try:
                    parts[index] = self._cut_to_context(series)
                except Exception as error:
                    verdicts[index] = error_for(batch.params.model_id, error)
            self._check_values(ticket, index, parts[index], verdicts, known_answers)
        return Batch.concat(parts)

    def _cut_to_context(self, series: Batch) -> Batch:
        """Cut a batch of one series, covariates included, to what `ModelFacts.context` keeps."""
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
        known_answers: dict[int, Series],
    ) -> None:
        """Revise one series' verdict from its values, and record any known part of its answer."""
        if not isinstance(verdicts[index], Footprint):
            return
        try:
            points_sent = ticket.call.batch.history[index].shape[1]
            skipped_rows = max(0, points_sent - series.values.shape[1])
            screening.check_values(series, skipped_rows, self.facts)
            answer = self._known_answer(series, ticket, index)
            if answer is not None:
                known_answers[index] = answer
                if not np.isnan(answer).any():
                    verdicts[index] = None
        except Exception as error:
            verdicts[index] = error_for(series.params.model_id, error)

    def _known_answer(self, series: Batch, ticket: Ticket, index: int) -> Series | None:
        """Return the answer with NaN for the targets that need the model, or None if all do."""
        facts = self.facts
        request = series.request(ticket.id + index)
        if self._has_value_hooks:
            facts.check(request)
            if (answer := facts.known_answer(request)) is not None:
                answer = np.array(answer, np.float64)
                shape = series.answer_shape
                # A call of one series may get an answer of any size, as from a detector.
                if answer.ndim != 2 or (ticket.is_bulk and answer.shape != shape):
                    raise ValueError(f"known_answer returned the shape {answer.shape}, not {shape}")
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


def _overrides_a_value_hook(facts: ModelFacts) -> bool:
    for name in _VALUE_HOOKS:
        hook = getattr(type(facts), name)
        if hook is not getattr(ModelFacts, name) and not hasattr(hook, "reads_only_shape"):
            return True
    return False


def error_for(model_id: str, error: Exception) -> InferenceError:
    """Return the error to show to the caller. An unexpected exception is logged and wrapped."""
    if isinstance(error, InferenceError):
        # The traceback would keep the input alive.
        return error.with_traceback(None)
    _log.error("Model %s failed", model_id, exc_info=error)
    return InferenceError(f"Model {model_id} failed: {describe(error)}")
