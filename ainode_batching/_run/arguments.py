"""The options of `ainode-batching run`."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from iotdb.ainode.core.inference.api.errors import printable
from iotdb.ainode.core.inference.api.options import whole_number

from ..cli import add_connection_arguments, typed


class FailureLimit(NamedTuple):
    """The value of --max-failed: a number of series, or a share of them."""

    text: str
    series: int = 0
    share: Fraction = Fraction(0)

    def allows(self, failed: int, series: int) -> bool:
        """Return whether that many failures, among that many series, are within the limit."""
        return failed <= self.series + self.share * series


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `run` to its parser."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="one INSERT INTO, with {slice} in its data")
    add("--database", required=True, type=_name, help="where the statement runs")
    add("--table", required=True, type=_name, help="the table or view whose devices are sliced")
    add("--where", metavar="SQL", help="only the devices that meet this condition")
    add("--name", type=typed(_one_line), help="for logs and metrics (default: the file's)")
    add("--report", type=Path, metavar="FILE.html", help="write one page about the run")
    add(
        "--max-failed",
        type=typed(_failure_limit),
        default="1%",
        metavar="N|N%",
        help="exit 1 if more series than this fail or have no rows (default: 1%%)",
    )
    add(
        "--parallel",
        type=typed(whole_number(1, 32)),
        metavar="N",
        help="slices at a time (default: one for each DataNode, at least 2 and at most 8)",
    )
    add(
        "--patience",
        type=typed(whole_number(1, 86_400)),
        default=600,
        metavar="SECONDS",
        help="stop if no slice ends for this long (default: %(default)s)",
    )
    add("--no-flush", action="store_true", help="do not FLUSH after each slice")
    add("--dry-run", action="store_true", help="check the statement, and show the slices")
    add_connection_arguments(parser)


def run_name(arguments: argparse.Namespace) -> str:
    """Return the run's name, which is --name or else that of the statement's file."""
    return arguments.name or printable(arguments.file.stem)


def _name(text: str) -> str:
    """Return a database's or table's name as IoTDB stores it: unquoted and in lower case."""
    return text.strip().removeprefix('"').removesuffix('"').lower()


def _one_line(text: str) -> str:
    if not (text.isprintable() and 0 < len(text.strip()) <= 100):
        raise ValueError("one line of 1 to 100 characters")
    return text.strip()


def _failure_limit(text: str) -> FailureLimit:
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,12}", text):
        return FailureLimit(text, series=int(text))
    if match := re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,9}) ?(%?)", text):
        share = Fraction(match[1]) / (100 if match[2] else 1)
        # A bare 1.0 could be one series or all of them.
        if share < 1 or (share == 1 and match[2]):
            return FailureLimit(text, share=share)
    raise ValueError("a number of series such as 10, or a share such as 1%")
