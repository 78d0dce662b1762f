"""Choosing a release, against a Maven that has only the versions it is told of."""

import os

import pytest

from ainode_batching._harness.local import jars
from ainode_batching._harness.local.jars import (
    OLDER_VERSION,
    VERSION,
    UnresolvedJars,
    newest_release,
)

MAVEN = """#!/bin/sh
case "$*" in *-Dartifact=*)
  version=${4#*iotdb-parent:}
  echo "<project><repositories><repository><id>extra</id></repository></repositories></project>" \\
    > "iotdb-parent-${version%:pom}.pom"
  exit
esac
cat pom.xml >> "$HOME/asked"
grep -qFf "$HOME/offered" pom.xml && mkdir lib && exit
echo "[ERROR] Could not resolve tsfile"
exit 1
"""


@pytest.fixture
def offer(tmp_path, monkeypatch):
    for program in ("mvn", "java"):
        (tmp_path / program).write_text(MAVEN)
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("IOTDB_LIB", raising=False)
    return lambda *versions: (tmp_path / "offered").write_text("\n".join(versions))


def test_a_failed_resolution_is_remembered_for_a_day(offer, monkeypatch):
    offer(OLDER_VERSION)
    older = newest_release()
    assert older.jars.name == f"iotdb-{OLDER_VERSION}" and "tsfile" in older.problem
    offer(OLDER_VERSION, VERSION)
    assert newest_release() == older
    monkeypatch.setattr(jars, "_TRY_AGAIN_AFTER_S", 0)
    assert (newest_release().jars.name, newest_release().problem) == (f"iotdb-{VERSION}", None)


def test_being_offline_is_not_remembered(offer):
    offer()
    with pytest.raises(UnresolvedJars):
        newest_release()
    offer(OLDER_VERSION, VERSION)
    assert newest_release().problem is None


@pytest.mark.parametrize("version", [VERSION, OLDER_VERSION])
def test_a_given_folder_wins_and_is_known_by_its_jars(version, offer, tmp_path, monkeypatch):
    offer(OLDER_VERSION)
    newest_release()
    (tmp_path / f"iotdb-confignode-{version}.jar").touch()
    monkeypatch.setenv("IOTDB_LIB", str(tmp_path))
    release = newest_release()
    assert (release.jars, bool(release.problem)) == (tmp_path, version == OLDER_VERSION)


def test_the_repositories_that_iotdb_adds_are_switched_off(offer, tmp_path):
    offer(VERSION)
    newest_release()
    repository = (tmp_path / "asked").read_text().partition("<id>extra</id>")[2]
    assert "<releases><enabled>false" in repository.partition("</repository>")[0]
