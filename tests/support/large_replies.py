"""Small requests with large replies. Their series are constant, so no model has to run."""

import socket

import numpy as np

from iotdb.ainode.core.inference.wire.client import Client, forecast_request
from support.fleets import fleet_of, request_for

HORIZON = 2880


def fleet_request(series):
    """The reply has 45 KiB for each series."""
    constant = 1000 * np.arange(4), np.ones(4)
    return request_for("chronos2", fleet_of(*[constant] * series), HORIZON)


def block_request(columns):
    """The reply has 22.5 KiB for each column."""
    return forecast_request("chronos2", np.ones((columns, 4)), HORIZON)


def caller_that_waits(port, request, tls=None):
    """Return a client that has sent the request, and whose socket buffers little of the reply."""
    client = Client(port, tls=tls)
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
    client.send("forecast", request)
    return client
