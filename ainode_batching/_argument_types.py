from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any


def typed(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Lets argparse show what one of our value readers expects."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}") from None

    return convert
