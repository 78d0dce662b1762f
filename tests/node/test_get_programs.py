"""What `make demo` and `make test` do about the Java that they find."""

import os
import shutil
import subprocess

import pytest

from support.nodes import ROOT


def jdk(home, version, *programs):
    (home / "bin").mkdir(parents=True)
    banners = {"java": f'openjdk version "{version}"', "javac": f"javac {version}"}
    for program in programs:
        (home / "bin" / program).write_text(f"#!/bin/sh\necho '{banners[program]}' >&2\n")
        (home / "bin" / program).chmod(0o755)
    return home


@pytest.mark.parametrize(
    ("java", "javac", "linked"),
    [
        ("17.0.15", "17.0.15", []),
        ("21", "21", []),
        ("11.0.24", "11.0.24", ["java", "javac"]),
        ("1.8.0_412", "1.8.0_412", ["java", "javac"]),
        ("17.0.15", "11.0.24", ["javac"]),
        ("17.0.15", None, ["javac"]),
    ],
)
def test_a_java_that_is_old_or_has_no_compiler_is_replaced(java, javac, linked, tmp_path):
    path = [jdk(tmp_path / "jre", java, "java") / "bin", tools := tmp_path / "tools"]
    if javac:
        path.append(jdk(tmp_path / "jdk", javac, "javac") / "bin")
    for folder in tools, (links := tmp_path / "links"):
        folder.mkdir()
    for tool in "bash", "grep", "ln":
        (tools / tool).symlink_to(shutil.which(tool))
    fit = jdk(tmp_path / "a fit one", "17.0.15", "java", "javac")
    env = {"PATH": os.pathsep.join(map(str, path)), "JAVA_HOME": fit, "HOME": tmp_path}
    subprocess.run([ROOT / "scripts/get-programs", links, "java", "javac"], env=env, check=True)
    assert sorted(link.readlink() for link in links.iterdir()) == [fit / "bin" / n for n in linked]
