import numpy as np
import pytest

from iotdb.ainode.core.inference.api import InvalidRequest, Priority
from iotdb.ainode.core.inference.api.call import Call
from iotdb.ainode.core.inference.engine.options import read_options
from iotdb.ainode.core.inference.families.classic import ClassicFacts
from iotdb.ainode.core.inference.families.declared import DeclaredFacts
from iotdb.ainode.core.inference.families.moirai2.facts import Moirai2Facts
from iotdb.ainode.core.inference.families.toto.facts import TotoFacts
from support.golden import WAVE
from support.requests import validated
from support.small_models import facts_of


@pytest.fixture(scope="module")
def check(weights):
    facts = {model: facts_of(model, folder) for model, folder in weights.items()}
    facts |= {"arima": ClassicFacts(), "mine": DeclaredFacts()}
    facts |= {"moirai2": Moirai2Facts.from_config({}), "toto": TotoFacts.from_config({})}

    def run(model, series=WAVE, horizon=24, **options):
        return validated(facts[model], model, series, horizon, **options)

    return run


def holding(value):
    return np.where(np.arange(len(WAVE)) == 150, value, WAVE)


@pytest.mark.parametrize(
    ("model", "call", "message"),
    [
        ("timer_xl", {"series": WAVE[:95]}, "Input length must be at least 96"),
        ("sundial", {"series": WAVE[:15]}, "Input length must be at least 16"),
        ("timer_xl", {"series": [WAVE, WAVE]}, "takes one column, but the input has 2"),
        ("chronos2", {"series": WAVE[:0]}, "Input is empty: it has no rows"),
        ("chronos2", {"series": np.zeros((0, 9))}, "Input is empty: it has no value column"),
        ("chronos2", {"horizon": 0}, "between 1 and 2880, got 0"),
        ("chronos2", {"horizon": -1}, "between 1 and 2880, got -1"),
        (
            "chronos2",
            {"horizon": 2881},
            "^Attribute output_length expect value between 1 and 2880, got 2881 instead.$",
        ),
        ("arima", {"series": holding(np.inf)}, "inf in row 151 of column 1"),
        ("chronos2", {"series": holding(1e300), "context_length": "64"}, r"1e\+300 in row 151"),
        ("chronos2", {"series": [WAVE, WAVE * np.nan]}, "column 2 holds only NULL or NaN"),
        ("sundial", {"series": holding(np.nan)}, "cannot forecast across a gap.*row 151"),
        ("timer_xl", {"output_length": "24"}, "cannot be set by the option output_length"),
        ("timer_xl", {"revin": "maybe"}, "Option revin must be true or false, not 'maybe'"),
        ("sundial", {"num_samples": "1001"}, "from 1 to 1000"),
        ("sundial", {"seed": "-1"}, "Option seed must be a whole number"),
        ("sundial", {"priority": "urgent"}, "one of high, normal, low"),
        ("sundial", {"timeout_ms": "0"}, "Option timeout_ms"),
        ("chronos2", {"unrolled_quantiles": "0.33"}, "a rising list"),
        ("chronos2", {"batch_size": "x"}, "Option batch_size"),
        ("toto", {"num_samples": "15"}, "multiple of samples_per_batch"),
        ("moirai2", {"series": [WAVE, WAVE], "horizon": 65}, "at most 64 points ahead"),
        ("mine", {f"o{n}": "" for n in range(65)}, "65 options; the limit is 64"),
        ("mine", {"note": "x" * 1024}, "limit of 1024 characters"),
    ],
)
def test_bad_input_is_refused_in_plain_words(check, model, call, message):
    with pytest.raises(InvalidRequest, match=message) as raised:
        check(model, **call)
    assert raised.value.code == 1599


def test_options_are_typed_for_built_in_models_and_text_for_a_users(check):
    request = check("sundial", revin="FALSE", num_samples=" 20", seed="'7'", priority="low")
    assert (request.options, request.seed) == ({"revin": False, "num_samples": 20}, 7)
    assert check("mine", depth="3", priority="low").options == {"depth": "3"}


def test_an_option_that_would_mix_requests_never_reaches_the_model(check):
    assert check("chronos2", predict_batches_jointly="true", batch_size="8").options == {}


def test_an_unknown_option_is_refused_on_one_line(check):
    with pytest.raises(InvalidRequest, match=r"timer_xl has no option colour\\nerror forged\."):
        check("timer_xl", **{"colour\nERROR forged": "red"})


def test_only_what_the_model_reads_is_kept_and_checked(check):
    assert check("chronos2", np.arange(100_000.0)).points == 8192
    assert check("timer_xl", np.r_[np.nan, WAVE]).points == 192
    assert check("chronos2", holding(1e38)).points == 192


def test_attention_is_priced_into_a_very_long_input(check, weights):
    facts = facts_of("timer_xl", weights["timer_xl"])
    short, long = (facts.passes(check("timer_xl", np.arange(96.0 * n)))[0] for n in (10, 10_000))
    assert short == 10 and long > 10 * 10_000


def test_terms():
    call = Call.single("m", WAVE[None], 1, {"priority": "HIGH", "timeout_ms": "250"})
    terms = read_options(call, DeclaredFacts(), 50)
    assert (terms.priority, terms.timeout_s) == (Priority.HIGH, 0.25)


def test_option_names_ignore_case_and_spaces(check):
    request = check("sundial", **{"Revin": "false", " NUM_SAMPLES": "20", "Seed": "7"})
    assert (request.options, request.seed) == ({"revin": False, "num_samples": 20}, 7)
    assert check("mine", Depth="3", PRIORITY="low", Timeout_MS="9").options == {"Depth": "3"}
    with pytest.raises(InvalidRequest, match="Option seed is given twice"):
        check("sundial", seed="1", SEED="2")
    with pytest.raises(InvalidRequest, match="cannot be set by the option"):
        check("sundial", OUTPUT_LENGTH="24")


def test_a_known_answer_needs_every_target_constant(check, weights):
    facts = facts_of("chronos2", weights["chronos2"])
    still, mixed = (check("chronos2", [WAVE * 0 + 7, other], 3) for other in (WAVE * 0, WAVE))
    np.testing.assert_array_equal(facts.known_answer(still), [[7] * 3, [0] * 3])
    assert facts.known_answer(mixed) is None
