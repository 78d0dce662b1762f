from __future__ import annotations

import logging


def silence_client_logs() -> None:
    """IoTDB's client and Thrift log a stack trace for each failure that they also raise."""
    for name in ("IoTDB", "thrift"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
