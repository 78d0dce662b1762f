"""Finding IoTDB's jars, with stand-ins for Java and Maven."""

import os
import re

import pytest

from ainode_batching._errors import CommandError
from ainode_batching._harness.local.jars import MissingProgram, iotdb_jars

WORKING_MAVEN = 'cat pom.xml >> "$HOME/asked"; mkdir lib'


def java(version):
    return f"echo 'Picked up JAVA_TOOL_OPTIONS: -Xss1m\nopenjdk version \"{version}\"' >&2"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(program, script):
        (tmp_path / program).write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (tmp_path / program).chmod(0o755)

    for variable in "PATH", "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("IOTDB_LIB", raising=False)
    install("java", java("17.0.15"))
    install("mvn", WORKING_MAVEN)
    return install


@pytest.mark.parametrize("version", ["17", "21.0.4", "25-ea"])
def test_the_jars_are_fetched_once(version, install, tmp_path):
    install("java", java(version))
    assert iotdb_jars() == iotdb_jars() == tmp_path / "ainode-batching/iotdb-2.0.12"
    assert (tmp_path / "asked").read_text().count("<project") == 1


def test_the_repository_that_iotdb_adds_is_switched_off(install, tmp_path):
    iotdb_jars()
    repository = (tmp_path / "asked").read_text().partition("<id>jitpack.io</id>")[2]
    assert "<releases><enabled>false" in repository.partition("</repository>")[0]


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("[INFO] Scanning\n[ERROR] Could not resolve tsfile", "Could not resolve tsfile"),
        ("JAVA_HOME is not defined correctly", "JAVA_HOME is not defined correctly"),
        ("", "exit status 1"),
    ],
)
def test_a_failure_gives_mavens_reason_and_is_not_remembered(output, reason, install):
    install("mvn", f"mkdir lib; echo '{output}'; exit 1")
    with pytest.raises(CommandError, match=f"IoTDB 2.0.12: {reason}\n.*IOTDB_LIB"):
        iotdb_jars()
    install("mvn", WORKING_MAVEN)
    assert iotdb_jars().is_dir()


def test_a_given_folder_wins_and_must_hold_iotdb(install, tmp_path, monkeypatch):
    iotdb_jars()
    monkeypatch.setenv("IOTDB_LIB", "~")
    with pytest.raises(CommandError, match="IOTDB_LIB=~ holds no iotdb-confignode jar"):
        iotdb_jars()
    (tmp_path / "iotdb-confignode-2.0.10.jar").touch()
    assert iotdb_jars() == tmp_path


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (java("1.8.0_412"), "is 1.8.0_412"),
        (java("11.0.24"), "is 11.0.24"),
        ("echo 'Unable to locate a Java Runtime' >&2; exit 1", "does not run: Unable to locate"),
    ],
)
def test_an_unfit_java_is_refused_before_anything_is_fetched(script, cause, install, tmp_path):
    install("java", script)
    message = f"needs Java 17 or later, and {tmp_path / 'java'} {cause}"
    with pytest.raises(MissingProgram, match=re.escape(message)):
        iotdb_jars()
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(("program", "name"), [("java", "Java"), ("mvn", "Maven")])
def test_a_missing_program_is_named(program, name, install, tmp_path):
    (tmp_path / program).unlink()
    with pytest.raises(MissingProgram, match=f"^{name} is not installed"):
        iotdb_jars()
