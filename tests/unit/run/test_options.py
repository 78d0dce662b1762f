"""`run` checks its options before it connects."""

import os

import pytest

from ainode_batching import cli
from ainode_batching._errors import CommandError
from ainode_batching._run.command import _check_report


@pytest.mark.parametrize(
    ("option", "text"), [("--max-failed", "some"), ("--parallel", "0"), ("--every", "daily")]
)
def test_a_bad_value_is_quoted_once(option, text, capsys):
    words = ["run", "job.sql", "--database", "d", "--table", "t", option, text]
    with pytest.raises(SystemExit):
        cli._parser("run").parse_args(words)
    complaint = capsys.readouterr().err.splitlines()[-1]
    assert f"{option}: must be " in complaint
    assert complaint.endswith(f", not '{text}'") and complaint.count(", not ") == 1


@pytest.fixture
def locked_folder(tmp_path, monkeypatch):
    """A folder in which the user may create nothing, even if the tests run as root."""
    folder = tmp_path / "locked"
    folder.mkdir()
    monkeypatch.setattr(os, "access", lambda path, _: path != folder)
    return folder


def test_a_report_may_go_to_a_pipe_in_a_folder_that_is_not_writable(locked_folder, tmp_path):
    statement = tmp_path / "job.sql"
    statement.touch()
    os.mkfifo(locked_folder / "stdout")
    _check_report(locked_folder / "stdout", statement)
    with pytest.raises(CommandError, match="writable folder"):
        _check_report(locked_folder / "report.html", statement)


def test_a_link_is_judged_by_the_folder_of_its_target(locked_folder, tmp_path):
    (tmp_path / "link.html").symlink_to(locked_folder / "report.html")
    with pytest.raises(CommandError, match="writable folder"):
        _check_report(tmp_path / "link.html", tmp_path / "job.sql")
