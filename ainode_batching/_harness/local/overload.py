"""Waits for a node that is too busy to take a call."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
# The text, since CALL INFERENCE passes on a refusal's message but not its code.
_REFUSAL = re.compile(r"Overloaded: .*Retry in (\d+) s")


def wait_out_overload(call: Callable[[], _Result], patience_s: float = 600) -> _Result:
    """Calls again when the node says to, over RPC or SQL. Any other error is raised at once."""
    give_up_s = time.monotonic() + patience_s
    while True:
        try:
            return call()
        except Exception as error:
            refusal = _REFUSAL.search(str(error))
            if not refusal or time.monotonic() >= give_up_s:
                raise
            time.sleep(int(refusal[1]))
