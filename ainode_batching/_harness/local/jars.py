"""IoTDB's official jars, resolved with Maven and cached."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..._cache import cache_folder
from ..._errors import CommandError

VERSION = "2.0.12"
MIN_JAVA_VERSION = 17
LIB_VARIABLE = "IOTDB_LIB"
_DOWNLOADS_PER_DOT = 20
_MAX_REASON_CHARACTERS = 500

# The plugin's version is pinned, because the dependencies of older ones, such as Maven's default,
# name third-party repositories.
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
# IoTDB's POM gives the release's versions, and adds a repository that we need nothing from.
# It is our parent, since only a child POM can switch that off. An import would still ask there.
_PROJECT = f"""<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>org.apache.iotdb</groupId><artifactId>iotdb-parent</artifactId>
    <version>{VERSION}</version><relativePath/>
  </parent>
  <groupId>local</groupId><artifactId>iotdb-runtime</artifactId><version>1</version>
  <packaging>pom</packaging>
  <repositories><repository>
    <id>jitpack.io</id><url>file:///switched-off</url>
    <releases><enabled>false</enabled></releases><snapshots><enabled>false</enabled></snapshots>
  </repository></repositories>
  <dependencies><dependency>
    <groupId>org.apache.iotdb</groupId><artifactId>iotdb-confignode</artifactId>
    <version>{VERSION}</version>
  </dependency></dependencies>
</project>
"""


class MissingProgram(CommandError):
    """Java or Maven is absent, or too old."""


def iotdb_jars() -> Path:
    """Return a folder of IoTDB's jars: $IOTDB_LIB if it is set, or else fetched with Maven."""
    _check_java()
    if configured := os.environ.get(LIB_VARIABLE):
        folder = Path(configured).expanduser().resolve()
        if not any(folder.glob("iotdb-confignode*.jar")):
            raise CommandError(
                f"{LIB_VARIABLE}={configured} holds no iotdb-confignode jar. "
                "Set it to the lib folder of an IoTDB distribution, or unset it."
            )
        return folder
    folder = cache_folder() / f"iotdb-{VERSION}"
    if not folder.is_dir():
        _fetch_jars(folder)
    return folder


def _check_java() -> None:
    requirement = f"IoTDB {VERSION} needs Java {MIN_JAVA_VERSION} or later"
    if not (java := shutil.which("java")):
        raise MissingProgram(f"Java is not installed, and {requirement}.")
    output = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    if not (version := re.search(r'version "((\d+)[^"]*)', output)):
        raise MissingProgram(f"{requirement}, and {java} does not run: {output.strip()}")
    if int(version[2]) < MIN_JAVA_VERSION:
        raise MissingProgram(f"{requirement}, and {java} is {version[1]}. Put a newer one on PATH.")


def _fetch_jars(folder: Path) -> None:
    alternative = f"set {LIB_VARIABLE} to the lib folder of an IoTDB distribution"
    if not shutil.which("mvn"):
        raise MissingProgram(
            f"Maven is not installed. Install it to fetch IoTDB, or {alternative}."
        )
    print(f"Fetching IoTDB {VERSION} with Maven into {folder} ", end="", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as project:
        Path(project, "pom.xml").write_text(_PROJECT)
        if reason := _run_maven(project):
            raise CommandError(
                f"Maven could not fetch IoTDB {VERSION}: {reason}\nTry again, or {alternative}."
            )
        # Another process may have fetched them meanwhile.
        if not folder.is_dir():
            Path(project, "lib").rename(folder)


def _run_maven(project: str) -> str | None:
    """Run Maven and show its progress. Return why it failed, or None if it succeeded."""
    command = ["mvn", "-B", "-U", _COPY_JARS, "-DincludeScope=runtime", "-DoutputDirectory=lib"]
    error_lines = []
    downloads = 0
    with subprocess.Popen(
        command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as maven:
        for line in maven.stdout or ():
            if "Downloaded from" in line:
                downloads += 1
                if downloads % _DOWNLOADS_PER_DOT == 0:
                    print(".", end="", flush=True)
            elif not line.startswith(("[INFO]", "[WARNING]")):
                error_lines.append(line.replace("[ERROR]", ""))
    print()
    if not maven.returncode:
        return None
    reason = " ".join("".join(error_lines).split())
    return reason[:_MAX_REASON_CHARACTERS] or f"exit status {maven.returncode}"
