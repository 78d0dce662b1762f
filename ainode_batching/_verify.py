"""`ainode-batching verify`: compares a model's batched answers with its unbatched ones.

It is the self-check that every pool runs at load, on more requests.
"""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

import numpy as np

from iotdb.ainode.core.inference.api import Batch, ModelFacts, Request, Series
from iotdb.ainode.core.inference.api.bound import error_over_bound
from iotdb.ainode.core.inference.api.errors import UnknownDevice, describe
from iotdb.ainode.core.inference.batching import Batcher, Model
from iotdb.ainode.core.inference.batching.registry import strategies_to_try
from iotdb.ainode.core.inference.families.declared import DeclaredFacts
from iotdb.ainode.core.inference.families.registry import families
from iotdb.ainode.core.inference.hosts.choice import choose_host
from iotdb.ainode.core.inference.nn.facts import PackableFacts
from iotdb.ainode.core.inference.node.startup import logs
from iotdb.ainode.core.inference.node.startup.settings import read_settings
from iotdb.ainode.core.inference.tuning import keys
from iotdb.ainode.core.inference.tuning.probe import probe
from iotdb.ainode.core.inference.tuning.settings import Settings
from iotdb.ainode.core.inference.worker import running, selfcheck
from iotdb.ainode.core.inference.worker.acceleration import FAST_SHIFTS
from iotdb.ainode.core.inference.worker.loading import model_opener
from iotdb.ainode.core.inference.worker.messages import ACCELERATIONS
from iotdb.ainode.core.inference.worker.probes import (
    extra_requests,
    hard_requests,
    is_accepted,
    probe_requests,
)
from iotdb.ainode.core.inference.worker.spawn import pool_environment
from iotdb.ainode.core.inference.worker.trials import relative_shift
from iotdb.ainode.core.inference.worker.worker import accelerate

from ._errors import CommandError

_GAPPY_POINTS = 250
_GAP = slice(100, 140)
# Each is (targets, points, horizon).
_SHAPES = (
    *((1, points, 24) for points in (96, 97, 191, 192, 192, 200, _GAPPY_POINTS, 512)),
    *((1, 288, horizon) for horizon in (1, 17, 32, 96, 97, 721)),
    (1, 1441, 192),
    (2, 130, 24),
    (2, 140, 30),
    (3, 300, 48),
)


def run(arguments: argparse.Namespace) -> int:
    """Check each strategy that batches, print the results, and return the exit status."""
    os.environ.update(pool_environment())
    settings = read_settings(arguments.home, probe())
    logs.start(None)
    _, open_store = choose_host(arguments.host)
    store = open_store(settings)
    if not store.has_model(arguments.model):
        raise CommandError(_no_such_model(arguments.model))
    device = arguments.device or next(iter(settings.devices))
    if device not in settings.devices:
        raise UnknownDevice(device)
    spec = store.spec(arguments.model)
    reference = "the model's own pipeline" if spec.loader else "our executor"
    print(f"{spec.model_id} on {device}: batched, against each request alone in {reference}")
    open_model = model_opener(spec, device)
    all_passed = True
    strategies = strategies_to_try(spec.candidate_facts, settings[keys.BATCHER])
    for facts in spec.candidate_facts:
        names = [
            strategy.batcher
            for strategy in strategies
            if strategy.facts is facts and strategy.batcher != "single"
        ]
        if names:
            all_passed &= _compare(open_model(facts), names, settings)
    if len(strategies) == 1:
        print("It runs one request at a time, so there is nothing to compare.")
    return 0 if all_passed else 1


def _no_such_model(model_id: str) -> str:
    if model_id in families():
        return (
            f"The family {model_id} has no built-in model. Give it a download or files=(), or "
            "register a model of it with CREATE MODEL."
        )
    return (
        f"No model is named {model_id!r}. Check --home and SHOW MODELS. The families are "
        f"{', '.join(families())}."
    )


def _compare(model: Model, strategies: list[str], settings: Settings) -> bool:
    """Print a line for each strategy, and return whether all of them passed."""
    requests = _varied_requests(model.facts, model.model_id)
    if isinstance(model.facts, PackableFacts):
        requests += extra_requests(model.facts, model.model_id)
        if settings[keys.PRECISION] == "exact":
            requests += hard_requests(model.facts, model.model_id)
    requests = [replace(request, id=-1 - index) for index, request in enumerate(requests)]
    all_passed = True
    expected = None
    for name in strategies:
        try:
            expected = expected or selfcheck.reference_answers(model, requests)
            batcher = selfcheck.open_unchecked_batcher(name, model)
            passed, result = _judge(batcher, settings, requests, expected)
        except Exception as error:
            passed = False
            result = describe(error)
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {result}")
        all_passed &= passed
    return all_passed


def _judge(
    batcher: Batcher, settings: Settings, requests: list[Request], expected: list[Series]
) -> tuple[bool, str]:
    """Run the requests together as a pool would. Return whether they pass, and by how much."""
    switched_off = ACCELERATIONS if settings[keys.ACCELERATIONS] == "off" else ()
    chosen = accelerate(batcher, settings[keys.PRECISION], switched_off)
    inputs = [request.series for request in requests]
    answers = running.run_together(batcher, requests)
    if batcher.model.facts.fills_horizon:
        for request, answer in zip(requests, answers, strict=True):
            expected_shape = Batch.from_request(request).answer_shape
            if answer.shape != expected_shape:
                raise running.wrong_shape_error(answer.shape, expected_shape)
    cases = list(zip(inputs, answers, expected, strict=True))
    largest = max(relative_shift(*case) for case in cases)
    result = (
        f"{len(cases)} requests, largest difference {largest:.1e} of the input's standard deviation"
    )
    if chosen and (limit := FAST_SHIFTS.get(chosen.setup.arithmetic)):
        share = largest / limit
        allowance = f"what {chosen.setup.arithmetic} may shift"
    else:
        share = max(error_over_bound(*case) for case in cases)
        allowance = "the bound"
    arithmetic = f"; {chosen.setup}" if chosen else ""
    return bool(share <= 1), f"{result}, {share:.1%} of {allowance}{arithmetic}"


def _varied_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """Return requests of every shape that the model accepts, one with a gap if it takes gaps."""
    probes = facts.probes() + [
        (targets, max(points, facts.min_points), horizon, {})
        for targets, points, horizon in _SHAPES
        if targets == 1 or (facts.fills_horizon and not facts.univariate)
    ]
    accepted = []
    takes_gaps = facts.accepts_gaps and not isinstance(facts, DeclaredFacts)
    for request in probe_requests(facts, probes, model_id):
        if takes_gaps and request.points == _GAPPY_POINTS:
            request.series[:, _GAP] = np.nan
            request = replace(request, series=facts.context(request.series, request.options))
        if is_accepted(facts, request):
            accepted.append(request)
    return accepted
