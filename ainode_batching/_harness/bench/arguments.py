"""The options of `ainode-batching bench`."""

from __future__ import annotations

import argparse
import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from iotdb.ainode.core.inference.api.address import parse_address
from iotdb.ainode.core.inference.api.options import one_of, whole_number
from iotdb.ainode.core.inference.families.registry import default_model, packed_models
from iotdb.ainode.core.inference.tuning.keys import KEYS, PRECISION, PROFILES
from iotdb.ainode.core.inference.tuning.values import decimal

from ...cli import typed
from ..local.processes import LOOPBACK
from .workloads import MIXES

ROUTES = ["statement", "partition", "run"]


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `bench` to its parser."""
    add = parser.add_argument
    add("--model", default=default_model(), choices=packed_models())
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--weights", type=Path, metavar="DIR", help="the model's folder (default: download it)"
    )
    weights.add_argument(
        "--random-weights",
        action="store_true",
        help="use random weights of the published size, and download nothing",
    )
    add("--device", type=typed(_device), default="cpu", help="cpu, or a GPU's number")
    add("--mix", type=_comma_list(one_of(list(MIXES))), default=["fleet"], help=", ".join(MIXES))

    add = parser.add_argument_group("the overview").add_argument
    add(
        "--all",
        action="store_true",
        help="time every model and fleet function through every interface, in one table. It takes "
        "--model (for the functions), the weights, --device, --series, --seconds and --rounds",
    )
    add("--only", type=_comma_list(str), default=[], help="these models' rows, or 'functions'")

    add = parser.add_argument_group("what to compare (lists take commas)").add_argument
    add("--profile", type=_comma_list(one_of(list(PROFILES))), default=[], help=", ".join(PROFILES))
    add(
        "--batcher", type=_comma_list(str), default=[], help="packed, padded, exact or module:Class"
    )
    add("--precision", type=_comma_list(KEYS[PRECISION].read), default=[], help="exact, fast")
    add(
        "--side",
        type=typed(_overrides),
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help="one more node with these keys, with or without ain_inference_; or 'default'",
    )
    add(
        "--against",
        type=typed(_other_node),
        action="append",
        default=[],
        metavar="HOST:PORT[:CLIENTS]",
        help="an AINode already running on this machine; ratios are to the first",
    )
    add(
        "--checkout",
        type=typed(_checkout),
        action="append",
        default=[],
        metavar="DIR",
        help="one more node from this source tree, such as an earlier release; it comes first",
    )
    add("--makers", action="store_true", help="also the model's own library, in memory")
    add("--plugin", action="store_true", help="run our nodes inside stock AINode")

    add = parser.add_argument_group("load").add_argument
    add(
        "--load",
        default="closed",
        choices=["closed", "poisson", "bursts", "fleet", "detect", "restart"],
    )
    add(
        "--series",
        type=typed(whole_number(1, 10**7)),
        help="in a fleet (default 400; a GPU: 100000)",
    )
    add(
        "--clients",
        type=_comma_list(whole_number(1, 2048)),
        help="closed loop (1,8,32; a GPU: 1,64,512)",
    )
    add(
        "--rate",
        type=_comma_list(_rate),
        default=["0.5x", "0.9x"],
        help="open loop: requests/s, or a multiple of our closed-loop capacity such as 3x",
    )
    add(
        "--priorities",
        type=typed(decimal(0, 0.5)),
        default=0.0,
        metavar="SHARE",
        help="open loop over RPC: this share is sent as high, and as much again as low",
    )
    add(
        "--busy",
        type=typed(whole_number(0, 256)),
        default=0,
        metavar="N",
        help="each node again, loaded and run beside N busy processes",
    )
    add("--via", default="rpc", choices=["rpc", "sql"])
    add(
        "--routes",
        type=_comma_list(one_of(ROUTES)),
        default=ROUTES,
        help=f"how a fleet is sent with --via sql: {', '.join(ROUTES)}. "
        "Only run takes a fleet of any size",
    )
    add(
        "--query-threads",
        type=typed(whole_number(1, 1024)),
        help="IoTDB's query_thread_count, for sql",
    )
    add("--seconds", type=typed(decimal(0, 3600)), default=5.0, help="per run (default 5)")
    add(
        "--rounds",
        type=typed(whole_number(1, 100)),
        default=3,
        help="alternating rounds (default 3)",
    )
    parser.add_argument("--output", type=Path, default=Path("bench-results"), metavar="DIR")


def _comma_list(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Return an argument type that applies `read` to each item of a comma-separated list."""
    return typed(lambda text: [read(word.strip()) for word in text.split(",")])


def _device(text: str) -> str:
    if not (match := re.fullmatch(r"cpu|(?:cuda:)?([0-9]+)", text.strip().lower())):
        raise ValueError("cpu, or a GPU's number such as 0")
    return match[1] or "cpu"


def _checkout(text: str) -> Path:
    folder = Path(text).expanduser().resolve()
    if not (folder / "ainode_batching").is_dir():
        raise ValueError("a folder that holds this project's source")
    return folder


def _rate(text: str) -> str:
    """Check a rate such as `200` or `3x`, and return it as text."""
    decimal(0, 100_000)(text.removesuffix("x"))
    return text


def _overrides(text: str) -> dict[str, str]:
    """Parse the value of --side into properties."""
    overrides = {}
    for word in [] if text == "default" else text.split():
        name, _, value = word.partition("=")
        key = name if name in KEYS else f"ain_inference_{name}"
        if key not in KEYS or not value:
            raise ValueError("KEY=VALUE pairs of the properties file")
        overrides[key] = value
    return overrides


def _other_node(text: str) -> tuple[str, int, int | None]:
    """Parse the value of --against into a host, a port and a limit on clients."""
    with_clients = re.fullmatch(r"(.+:[0-9]+):([0-9]+)", text)
    try:
        address = parse_address(with_clients[1] if with_clients else text)
        host = LOOPBACK if address.host == "localhost" else address.host
        if not ipaddress.ip_address(host).is_loopback:
            raise ValueError
        clients = whole_number(1, 65535)(with_clients[2]) if with_clients else None
    except ValueError:
        raise ValueError("HOST:PORT or HOST:PORT:CLIENTS with a loopback host") from None
    return host, address.port, clients
