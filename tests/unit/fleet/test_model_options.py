"""A model option that no model of the call has."""

import pytest

from ainode_batching.client import FleetError, fleet_detect
from support.repeating_node import RepeatingNode, meters, until

DATA = meters(a=until("2025-06-10", 20))


@pytest.fixture
def node(monkeypatch):
    return RepeatingNode().install(monkeypatch)


def options_by_model(node):
    return {call.model_id: dict(call.options) for call in node.calls}


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("season", "Did you mean sp?"),
        ("Priorty", "Did you mean priority?"),
        ("context_lenght", "Did you mean context_length?"),
        ("prediction_length", "The horizon is set by the argument horizon or output_length."),
        ("quantiles", "quantiles is an argument of the function, and not a model option."),
        ("gaps", "gaps is only for FORECAST and CALL INFERENCE. A fleet has the argument fill."),
        ("colour", "It takes sp, context_length, priority, timeout_ms, seed."),
    ],
)
def test_it_is_refused_with_the_nearest_name(node, option, advice):
    with pytest.raises(FleetError, match=f"repeater has no option {option.lower()}") as refusal:
        node.forecast(DATA, model_options={option: 24})
    assert str(refusal.value).endswith(advice) and not node.calls


def test_detecting_refuses_it_too(node):
    with pytest.raises(FleetError, match="has no option season"):
        fleet_detect(DATA, model_id="repeater", keys="meter", model_options="season=24")


def test_what_stock_and_the_node_read_is_accepted(node):
    node.forecast(DATA, model_options="SP=24, auto_adapt=true, context_length=48, priority=low")
    assert options_by_model(node) == {"repeater": {"SP": "24", "priority": "low"}}
    with pytest.raises(FleetError, match="auto_adapt must be true or false"):
        node.forecast(DATA, model_options="auto_adapt=maybe")


def test_each_of_several_models_gets_the_options_that_it_has(node):
    node.evaluate(DATA, "repeater; no_gaps", model_options="sp=24, lag=2, seed=1")
    assert options_by_model(node) == {
        "repeater": {"sp": "24", "seed": "1"},
        "no_gaps": {"lag": "2", "seed": "1"},
    }


def test_one_that_none_of_several_models_has_is_refused(node):
    with pytest.raises(FleetError, match=r"None of repeater, no_gaps has .* lags\..*mean lag\?"):
        node.evaluate(DATA, "repeater; no_gaps", model_options="lags=2")


def test_an_option_in_a_models_parentheses_must_be_its_own(node):
    with pytest.raises(FleetError, match="Model repeater has no option lag"):
        node.evaluate(DATA, "repeater(lag=2); no_gaps")


def test_a_model_with_its_own_pipeline_may_have_any(node):
    node.evaluate(DATA, "repeater; own_pipeline", model_options="colour=red")
    assert options_by_model(node) == {"repeater": {}, "own_pipeline": {"colour": "red"}}
