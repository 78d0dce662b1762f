"""Refuses an option that no model has, and suggests the name that was meant."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence

from .errors import InvalidRequest, printable
from .options import ENGINE_OPTIONS, flag, plain_name, typed_options, without

# All of stock AINode's pipelines read this. It only concerns how they fit covariates to the input.
_STOCK_OPTIONS = {"auto_adapt": flag}

# What other libraries, and earlier releases of IoTDB, call these things.
HORIZON_NAMES = (
    *("output_length", "outputlength", "predict_length", "prediction_length", "forecast_length"),
    *("horizon", "forecast_horizon", "fh", "h", "length", "periods", "steps"),
)
_SEASON_NAMES = (
    *("sp", "season", "seasons", "seasonal", "seasonality", "season_length", "m"),
    *("period", "periodicity", "seasonal_period", "seasonal_periods"),
)
_SEASON_OPTIONS = "sp", "seasonal_order"


def without_stock_options(options: Mapping[str, str], known: Collection[str]) -> dict[str, str]:
    """Checks and drops those that only stock's pipelines read. Raises InvalidRequest."""
    typed_options(options, _STOCK_OPTIONS)
    return without(options, *(name for name in _STOCK_OPTIONS if name not in known))


def refuse_unknown_options(
    options: Mapping[str, str],
    model_ids: Sequence[str],
    known: Iterable[str],
    advice: Mapping[str, str] | None = None,
) -> None:
    """Raises InvalidRequest. `advice` has a sentence for each name that belongs somewhere else."""
    if not options:
        return
    names = list(dict.fromkeys([*known, *ENGINE_OPTIONS]))
    if not (unknown := list(without(options, *names))):
        return
    name = plain_name(unknown[0])
    if len(model_ids) == 1:
        refusal = f"Model {model_ids[0]} has no option {printable(name)}. It takes"
    else:
        refusal = f"None of {', '.join(model_ids)} has an option {printable(name)}. They take"
    suggestion = _suggestion(name, names, advice or {})
    raise InvalidRequest(f"{refusal} {', '.join(names)}. {suggestion}".rstrip())


def _suggestion(name: str, known: Collection[str], advice: Mapping[str, str]) -> str:
    """The sentence that gives the right name, or nothing if no name is near."""
    sentences = dict(advice)
    if season_option := next((option for option in _SEASON_OPTIONS if option in known), None):
        sentences |= dict.fromkeys(_SEASON_NAMES, f"Did you mean {season_option}?")
    sentences |= {option.lower(): f"Did you mean {option}?" for option in known}
    nearest = difflib.get_close_matches(name, sentences, n=1, cutoff=0.7)
    return sentences[nearest[0]] if nearest else ""
