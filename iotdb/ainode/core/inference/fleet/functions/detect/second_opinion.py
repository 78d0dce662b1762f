"""Asks a model to forecast the windows on which the returned rows depend, and no others.

Windows are counted from 1970, so a check that comes a little later asks for the same ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....api import InvalidRequest, ModelFacts
from ....api.ragged import starts_of
from ...forecast.forecaster import Forecaster
from ...forecast.models import options_for_models, validation_call
from ...quality.missing import any_known
from ...request.arguments import ArgumentReader
from ...request.function import Parameter, Routine
from ...request.options import ResampleOptions
from ...resample.resampled import Resampled
from ...resample.window_table import WindowTable
from .judgement import Judgement

WINDOW_STEPS = 32
_CONTEXT_STEPS = 320
_SHORTEST_CONTEXT = 32
_WINDOWS_AT_ONCE = 256
_BAND = (0.1, 0.9)
# A larger value is still judged, but the model could not compute with it, and gets a gap instead.
_LARGEST_INPUT = 1e30


class _Window(NamedTuple):
    judgement: Judgement
    start: int


class SecondOpinion:
    """Runs the model of one call, and gives its forecasts to the judgements.

    The constructor raises InvalidRequest.
    """

    def __init__(
        self,
        arguments: ArgumentReader,
        get_facts: Callable[[str], ModelFacts],
        max_horizon: int,
        parameters: Sequence[Parameter],
    ) -> None:
        model_id = arguments.invocation.text("model_id")
        facts = get_facts(model_id)
        self._facts = facts
        self._max_horizon = max_horizon
        context = max(_CONTEXT_STEPS, facts.min_points)
        options = arguments.forecast_options(facts, WINDOW_STEPS, default_context=context)
        # The baseline takes out the effect of the covariates. Given their future, a model would
        # let a row's score depend on later rows.
        self._options = replace(
            options,
            columns=options.columns.without_covariates(),
            details=False,
            quantiles=_BAND if _gives_band(facts) else (),
            bounds=(-np.inf, np.inf),
            finds_running_totals=False,
        )
        self._first_start = min(max(_SHORTEST_CONTEXT, facts.min_points), options.extent.context)
        model_options = options_for_models(
            arguments.invocation.options("model_options"), {model_id: facts}, parameters
        )
        empty_call = validation_call(model_id, model_options[model_id], self._options, facts)
        # The next check asks for mostly the same windows, so the node may cache their forecasts.
        self.empty_call = replace(empty_call, repeats=True)
        input_values = _WINDOWS_AT_ONCE * options.columns.targets * options.extent.context
        # The inputs are held twice: window by window, and joined.
        input_bytes = 2 * np.dtype(float).itemsize * input_values
        self.working_bytes = self._forecaster(_WINDOWS_AT_ONCE).working_bytes + input_bytes

    def consult(self, judgements: Sequence[Judgement]) -> Routine[None]:
        """Forecast backwards from each series' end, until no earlier window could change its rows.

        A forecast may show that an event began earlier, so this can take several rounds.
        """
        forecast_from = {judgement: len(judgement.history.times) for judgement in judgements}
        while forecast_from:
            windows = []
            for judgement, stop in list(forecast_from.items()):
                first = judgement.first_step_that_matters()
                if first >= stop:
                    del forecast_from[judgement]
                    continue
                # This moves back to the start of the step's window.
                first -= (judgement.history.first_slot + first) % WINDOW_STEPS
                forecast_from[judgement] = first
                windows += [_Window(judgement, start) for start in range(first, stop, WINDOW_STEPS)]
                yield None
            for first in range(0, len(windows), _WINDOWS_AT_ONCE):
                yield from self._forecast(windows[first : first + _WINDOWS_AT_ONCE])

    def _forecast(self, candidates: Sequence[_Window]) -> Routine[None]:
        windows = []
        contexts = []
        for judgement, start in candidates:
            read = slice(max(0, start - self._options.extent.context), start)
            context = judgement.scores.adjusted[:, read]
            is_usable = (np.abs(context) <= _LARGEST_INPUT) & ~judgement.scores.holidays[:, read]
            context = np.where(is_usable, context, np.nan)
            # Just after a long silence there is nothing to forecast from, which is no failure.
            has_past = start >= self._first_start and np.count_nonzero(any_known(context)) >= 2
            if has_past and judgement.history.has_value[start : start + WINDOW_STEPS].any():
                windows.append(_Window(judgement, start))
                contexts.append(context)
        count = len(windows)
        if not count:
            return
        # To the forecaster, each window is a series of its own.
        lengths = np.array([context.shape[1] for context in contexts])
        ends = starts_of(lengths) + lengths
        upsampled = np.array([window.judgement.history.upsampled for window in windows])
        resampled = Resampled(
            np.arange(count), np.hstack(contexts), ends - lengths, ends, ends, upsampled
        )
        table = WindowTable(count, ResampleOptions(self._options.columns, self._options.extent))
        table.allot(resampled.ids, np.full((count, 1), WINDOW_STEPS))
        forecaster = self._forecaster(count)
        yield from forecaster.forecast(resampled, table, self.empty_call)
        failures = forecaster.report.statuses()
        for number, (judgement, start) in enumerate(windows):
            forecast = forecaster.values[..., number * WINDOW_STEPS : (number + 1) * WINDOW_STEPS]
            forecast[forecaster.report.failed[:, number]] = np.nan
            judgement.add_forecast(start, forecast, failures.get(number))

    def _forecaster(self, windows: int) -> Forecaster:
        return Forecaster(windows, self._options, self._facts, self._max_horizon)


def _gives_band(facts: ModelFacts) -> bool:
    try:
        facts.check_quantiles(_BAND)
    except InvalidRequest:
        return False
    return facts.gives_quantiles
