"""Inside real stock AINode, every kind of model gives stock's solo answer under mixed load."""

import os
import pickle
import random
import subprocess

import numpy as np
import pytest

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from support.classic import CLASSIC, DETECTORS, FORECASTERS
from support.golden import assert_within_bound
from support.nodes import TESTS, answer_to, at_once, start_command

STRATEGIES = {
    **dict.fromkeys(["chronos2", "timer_xl", "sundial", "tuned_timer"], "packed"),
    **dict.fromkeys(["moirai2", "toto", "moment", "drift_declared"], "padded"),
    "drift": "exact",
}
WHEN_PADDED = dict.fromkeys(["chronos2", "timer_xl", "sundial"], "padded")
SHAPES = [(200, 24), (200, 24), (203, 30), (208, 100), (250, 24), (197, 300), (600, 64), (220, 20)]


def requests():
    def series(targets, points):
        return np.stack([sensor(len(made) + 100 * n, points) for n in range(targets)])

    made = []
    for model in STRATEGIES:
        for points, horizon in SHAPES:
            made.append((model, series(1, points), horizon, {}))
    for model in ("chronos2", "moirai2", "toto", "moment"):
        for points in (130, 140):
            made.append((model, series(2, points), 24, {}))
    for model in ("chronos2", "moirai2", "toto"):
        for gap in (slice(50, 90), slice(0, 20)):
            made.append((model, series(1, 205), 24, {}))
            made[-1][1][:, gap] = np.nan
    for model, options in [
        ("toto", {"num_samples": 20, "seed": 5}),
        ("toto", {"num_samples": 20, "seed": 5}),
        ("sundial", {"num_samples": 3, "seed": 9}),
        ("timer_xl", {"revin": False}),
        ("drift", {"slope": "2"}),
    ]:
        made.append((model, series(1, 200), 24, options))
    for model in CLASSIC:
        # Stock's optimiser stops short of the fit that ours finds, so ARIMA is told to use it too.
        options = {"method": "lbfgs"} if model == "arima" else {}
        for points, horizon in (120, 12), (50, 96):
            # Values that stock's float32 does not round, since an optimiser would magnify that.
            rounded = np.round(series(1, points) * 64) / 64
            made.append((model, rounded, points if model in DETECTORS else horizon, options))
    made.append(("stray", series(1, 300), 300, {}))
    made[-1][1][0, [20, 200]] += [50, -50]
    return made


def for_stock(model, series, horizon, options):
    """Its forecasters begin at the last input row."""
    return model, series, horizon + (model in FORECASTERS), options


def corrected(model, stocks_answer):
    return stocks_answer[:, 1:] if model in FORECASTERS else stocks_answer


@pytest.mark.parametrize("batcher", ["auto", "padded"])
def test_every_model_gives_stocks_solo_answer(batcher, stock_python, weights, tmp_path):
    # A fixed window and work budget, so that requests meet however slow the machine is.
    keys = {"ain_inference_batcher": batcher, "ain_inference_batch_waiting_window_in_ms": 1000}
    keys["ain_inference_max_batch_points"] = 65_536
    node, asked = (
        LocalNode(tmp_path, weights, keys, command=start_command(stock_python)),
        requests(),
    )
    strategies = STRATEGIES if batcher == "auto" else WHEN_PADDED
    asked = [request for request in asked if batcher == "auto" or request[0] in strategies]
    random.Random(0).shuffle(asked)
    (tmp_path / "requests.pickle").write_bytes(
        pickle.dumps([for_stock(*request) for request in asked])
    )
    env = os.environ | {"IOTDB_AINODE_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    for task in ("models", "answers"):
        subprocess.run(
            [stock_python, "-P", TESTS / "support/stock_reference.py", task],
            env=env,
            cwd=tmp_path,
            check=True,
        )

    with node:
        for model in {request[0] for request in asked}:
            node.load(model)
        answers = at_once(lambda request: answer_to(node, *request[:3], **request[3]), asked)
        for model, strategy in strategies.items():
            assert f"{model} on cpu, strategy {strategy}," in node.log()
            assert node.metric("batch_size_sum", model=model) > node.metric(
                "batch_size_count", model=model
            )
        assert node.metric("batch_splits_total") == 0
        assert "run alone" not in node.log()
        assert "takes no quantiles or covariates" not in node.log()

    expected = pickle.loads((tmp_path / "answers.pickle").read_bytes())
    for (model, series, *rest), answer, wanted in zip(asked, answers, expected, strict=True):
        print(model, series.shape, *rest)
        assert_within_bound(series, answer, corrected(model, wanted))
