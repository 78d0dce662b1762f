"""A wider version of the self-check that every pool runs at load."""

from __future__ import annotations

import argparse
import contextlib
import os
from dataclasses import replace

import numpy as np

from iotdb.ainode.core.inference.api import InvalidRequest, ModelFacts, Request, Series
from iotdb.ainode.core.inference.api.bound import error_in_bounds
from iotdb.ainode.core.inference.api.errors import UnknownDevice, UnknownModel, describe
from iotdb.ainode.core.inference.batching import Batcher, Model
from iotdb.ainode.core.inference.batching.registry import ladder
from iotdb.ainode.core.inference.families.declared import DeclaredFacts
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
from iotdb.ainode.core.inference.worker.probes import extra_requests, hard_requests, probe_requests
from iotdb.ainode.core.inference.worker.spawn import pool_environment
from iotdb.ainode.core.inference.worker.trials import shift_of
from iotdb.ainode.core.inference.worker.worker import accelerate

# (targets, points, horizon)
_SHAPES = (
    *((1, points, 24) for points in (96, 97, 191, 192, 192, 200, 250, 512)),
    *((1, 288, horizon) for horizon in (1, 17, 32, 96, 97, 721)),
    (1, 1441, 192),
    (2, 130, 24),
    (2, 140, 30),
    (3, 300, 48),
)


def run(arguments: argparse.Namespace) -> int:
    os.environ.update(pool_environment())
    settings = read_settings(arguments.home, probe())
    logs.start(None)
    _, open_store = choose_host(arguments.host)
    store = open_store(settings)
    if not store.knows(arguments.model):
        raise UnknownModel(arguments.model)
    device = arguments.device or next(iter(settings.devices))
    if device not in settings.devices:
        raise UnknownDevice(device)
    spec = store.spec(arguments.model)
    reference = "the host's pipeline" if spec.loader else "our executor"
    print(f"{spec.model_id} on {device}: batched, against each request alone in {reference}")
    open_model, all_passed = model_opener(spec, device), True
    strategies = ladder(spec.readings, settings[keys.BATCHER])
    for facts in spec.readings:
        if names := [name for name, each in strategies if each is facts and name != "single"]:
            all_passed &= _compare(open_model(facts), names, settings)
    if len(strategies) == 1:
        print("It runs one request at a time, so there is nothing to compare.")
    return 0 if all_passed else 1


def _compare(model: Model, strategies: list[str], settings: Settings) -> bool:
    requests, all_passed, expected = _requests(model.facts, model.model_id), True, None
    if isinstance(model.facts, PackableFacts):
        requests += extra_requests(model.facts, model.model_id)
        if settings[keys.PRECISION] == "exact":
            requests += hard_requests(model.facts, model.model_id)
    requests = [replace(each, id=-1 - index) for index, each in enumerate(requests)]
    for name in strategies:
        try:
            expected = expected or selfcheck.reference_answers(model, requests)
            passed, result = _judge(
                selfcheck.open_trusted(name, model), settings, requests, expected
            )
        except Exception as error:
            passed, result = False, describe(error)
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {result}")
        all_passed &= passed
    return all_passed


def _judge(
    batcher: Batcher, settings: Settings, requests: list[Request], expected: list[Series]
) -> tuple[bool, str]:
    """With the accelerations that a pool would choose."""
    without = ACCELERATIONS if settings[keys.ACCELERATIONS] == "off" else ()
    chosen = accelerate(batcher, settings[keys.PRECISION], without)
    inputs = [request.series for request in requests]
    answers = running.run_together(batcher, requests)
    cases = list(zip(inputs, answers, expected, strict=True))
    largest = max(shift_of(*case) for case in cases)
    result = (
        f"{len(cases)} requests, largest difference {largest:.1e} of the input's standard deviation"
    )
    if chosen and (limit := FAST_SHIFTS.get(chosen.setup.arithmetic)):
        share, of = largest / limit, f"what {chosen.setup.arithmetic} may shift"
    else:
        share, of = max(error_in_bounds(*case) for case in cases), "the bound"
    arithmetic = f"; {chosen.setup}" if chosen else ""
    return bool(share <= 1), f"{result}, {share:.1%} of {of}{arithmetic}"


def _requests(facts: ModelFacts, model_id: str) -> list[Request]:
    probes = facts.probes() + [
        (targets, max(points, facts.min_points), horizon, {})
        for targets, points, horizon in _SHAPES
        if targets == 1 or (facts.fills_horizon and not facts.univariate)
    ]
    accepted = []
    for request in probe_requests(facts, probes, model_id):
        if facts.accepts_gaps and not isinstance(facts, DeclaredFacts) and request.points == 250:
            request.series[:, 100:140] = np.nan
            request = replace(request, series=facts.context(request.series, request.options))
        with contextlib.suppress(InvalidRequest):
            facts.check(request)
            accepted.append(request)
    return accepted
