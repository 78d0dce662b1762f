"""Small requests with large replies. Their series are constant, so no model has to run."""

import socket
import struct

import numpy as np

from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import Client, forecast_request

HORIZON = 2880


def fleet_request(series):
    """Version 1 of the frame. The reply has 45 KiB for each series."""
    rows = 4 * series
    head = struct.pack(
        "<4s7I3q2I", b"\xffFLT", 1, series, rows, 1, 0, 0, 0, 1000, 0, -(2**63), 0, 0
    )
    times, offsets = np.tile(1000 * np.arange(4), series), np.arange(0, rows + 1, 4, "<i4")
    block = b"".join([head, times.astype("<i8"), np.ones(rows, "<f8"), offsets])
    return structs.ForecastRequest("chronos2", block, HORIZON)


def block_request(columns):
    """The reply has 22.5 KiB for each column."""
    return forecast_request("chronos2", np.ones((columns, 4)), HORIZON)


def caller_that_waits(port, request, tls=None):
    """It has sent the request, and the system holds little of a reply that it does not read."""
    client = Client(port, tls=tls)
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
    client.send("forecast", request)
    return client
