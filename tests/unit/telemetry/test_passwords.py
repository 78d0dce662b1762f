"""No password reaches a log line, and no masking gives one away."""

import logging
import time

import pytest

from iotdb.ainode.core.inference.node.startup import logs
from iotdb.ainode.core.inference.telemetry import iotdb_series
from iotdb.ainode.core.inference.telemetry.metrics import Metrics
from iotdb.ainode.core.inference.tuning.file import SettingsError
from iotdb.Session import Session
from support.settings import settings_from

KEY = "ain_metric_iotdb_reporter_password"


@pytest.fixture
def log_text(tmp_path, monkeypatch, capsys):
    """Starts the node's logs. Gives what the console and the files have received."""
    for name in ("iotdb.ainode.core.inference", "asyncio"):
        for field in ("handlers", "propagate", "level"):
            logger = logging.getLogger(name)
            monkeypatch.setattr(logger, field, getattr(logger, field))
    monkeypatch.setattr(logs, "_files", [])
    record_factory = logging.getLogRecordFactory()
    logs.start(tmp_path)
    yield lambda: capsys.readouterr().out + "".join(file.read_text() for file in tmp_path.iterdir())
    logging.setLogRecordFactory(record_factory)
    for file in logs._files:
        file.close()


def push_once(monkeypatch, password, open_session):
    pauses = [None]
    monkeypatch.setattr(time, "sleep", lambda _: pauses.pop())
    monkeypatch.setattr(Session, "open", open_session)
    login = {"host": "127.0.0.1", "port": 1, "user": "root", "password": password}
    with pytest.raises(IndexError):
        iotdb_series.push_forever(Metrics("prod", 1, "ALL", {}, list), "metric", 1, login)


def test_a_password_that_is_also_a_word_of_the_message_is_not_given_away(monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("803: No permissions on root.__system.metric")

    push_once(monkeypatch, "root", refuse)
    assert "No permissions on root.__system.metric" in caplog.text


def test_a_password_that_cannot_be_encoded_is_not_quoted(monkeypatch, caplog):
    password = "hunter\udce9"
    push_once(monkeypatch, password, lambda _: password.encode())
    assert "not valid Unicode" in caplog.text
    assert "dce9" not in caplog.text


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("Cannot reach https://me:hunter2@127.0.0.1:3128/x", "https://me:***@127.0.0.1:3128/x"),
        ("Cannot reach redis://:hun@ter2@127.0.0.1", "redis://:***@127.0.0.1"),
        ("TSOpenSessionReq(username='root', password='hun ter2')", "username='root'"),
        ("{'user': 'root', 'password': 'hunter2'}", "'user': 'root'"),
    ],
)
def test_a_password_in_a_librarys_exception_is_hidden(log_text, text, kept):
    logging.getLogger("asyncio").error("Failed: %s", text, exc_info=ValueError(text))
    logs.record_error(text)
    logged = log_text()
    assert kept in logged
    assert "hun" not in logged and "ter2" not in logged


def test_a_library_that_logs_by_itself_hides_them_too(log_text, caplog):
    logging.getLogger("some_library").warning("Retrying %s", "http://me:hunter2@127.0.0.1")
    assert caplog.messages == ["Retrying http://me:***@127.0.0.1"]


@pytest.mark.parametrize(
    "content",
    [
        f"{KEY}=\nhunter2",
        f"{KEY}=\nhun:ter2",
        f"{KEY}hunter2",
        f"{KEY}\N{FULLWIDTH EQUALS SIGN}hunter2",
        f"{KEY}=x\\uhunter2",
        f"ain_rpc_port=10810\\\n{KEY}=hunter2",
        "ain_metric_iotdb_reporter_host=root:hunter2@127.0.0.1",
    ],
)
def test_a_mistyped_properties_file_is_reported_without_its_password(content):
    try:
        (report,) = settings_from(content).warnings
    except SettingsError as error:
        report = str(error)
    assert "line" in report
    assert "hun" not in report.partition("line")[2]


def test_other_lines_are_left_alone(log_text):
    line = "Fleet m for root@10.0.0.7: https://127.0.0.1:80/m@main in root.__system, bad password"
    logging.getLogger("iotdb.ainode.core.inference.node").warning(line)
    assert line in log_text()


def test_the_settings_do_not_print_their_passwords():
    assert "hunter2" not in repr(settings_from(f"{KEY}=hunter2"))
