"""Every place that takes host:port reads it by the same rules."""

import socket
from unittest.mock import Mock

import pandas as pd
import pytest

from ainode_batching._client.arguments import node_address
from ainode_batching._run import command as run_command
from ainode_batching._sql.session import CONNECTION_ERRORS, Server
from ainode_batching.cli import _parser
from ainode_batching.client import FleetError
from iotdb.ainode.core.inference.api.address import parse_address
from iotdb.ainode.core.inference.tuning.file import SettingsError
from support.settings import settings_from

ADDRESS_KEYS = ["ain_seed_config_node", "ain_inference_ray_address"]


def from_command_line(text):
    return _parser("install-sql").parse_args(["install-sql", ".", f"--address={text}"]).address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("127.0.0.1:10810", ("127.0.0.1", 10810)),
        (" db-1.plant_a.example:1 ", ("db-1.plant_a.example", 1)),
        ("[::1]:10810", ("::1", 10810)),
        ("[fe80::1%eth0]:65535", ("fe80::1%eth0", 65535)),
    ],
)
def test_an_address_means_the_same_everywhere(text, expected):
    assert node_address(text) == from_command_line(text) == expected
    for key in ADDRESS_KEYS:
        value = settings_from(f"{key}={text}")[key]
        assert value == text.strip()
        assert parse_address(value) == expected


@pytest.mark.parametrize(
    "text", ["a:0", "a:65536", "a:", ":1", "::1", "::1:10810", "[a]:1", "http://a:1", "a:1,b:2"]
)
def test_a_bad_address_is_refused_everywhere(text, capsys):
    with pytest.raises(FleetError, match="host:port"):
        node_address(text)
    with pytest.raises(SystemExit):
        from_command_line(text)
    assert "host:port" in capsys.readouterr().err
    for key in ADDRESS_KEYS:
        with pytest.raises(SettingsError, match="host:port"):
            settings_from(f"{key}={text}")


@pytest.mark.parametrize(("text", "host"), [("node", "node"), ("[::1]", "::1")])
def test_a_port_may_be_left_out_where_it_has_a_default(text, host):
    assert node_address(text) == (host, 10810)
    assert from_command_line(text) == (host, 6667)
    with pytest.raises(ValueError, match="host:port"):
        parse_address(text)


@pytest.mark.parametrize("host", ["::1", "127.0.0.1"])
def test_a_run_finds_the_other_data_nodes_from_either_kind_of_address(host, monkeypatch):
    urls = pd.DataFrame([(host, 6667), (host, 6668)])
    monkeypatch.setattr(Server, "open", lambda _: Mock())
    monkeypatch.setattr(run_command, "query", lambda *_: urls)
    assert run_command._data_nodes(Server(host), "db") == [Server(host), Server(host, 6668)]


def test_a_command_reaches_a_data_node_over_ipv6():
    try:
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with listener:
        with pytest.raises(CONNECTION_ERRORS):
            Server("::1", listener.getsockname()[1]).open(patience_s=0.1)
        listener.setblocking(False)
        with listener.accept()[0] as connection:
            assert b"openSession" in connection.recv(4096)
