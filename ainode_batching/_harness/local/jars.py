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

VERSION, LEAST_JAVA = "2.0.12", 17
LIB_VARIABLE = "IOTDB_LIB"

# The dependencies of older versions, such as Maven's default, name third-party repositories.
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
# IoTDB's POM gives the release's versions, and adds a repository that we need nothing from.
# Only a child can switch that off: with the POM imported, Maven would still ask there.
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
    """A folder of jars that runs both nodes here: $IOTDB_LIB if it is set, else Maven's."""
    _check_java()
    if given := os.environ.get(LIB_VARIABLE):
        folder = Path(given).expanduser().resolve()
        if not any(folder.glob("iotdb-confignode*.jar")):
            raise CommandError(f"{LIB_VARIABLE}={given} holds no iotdb-confignode jar.")
        return folder
    folder = cache_folder() / f"iotdb-{VERSION}"
    if not folder.is_dir():
        _resolve(folder)
    return folder


def _check_java() -> None:
    needed = f"IoTDB {VERSION} needs Java {LEAST_JAVA} or later"
    if not (java := shutil.which("java")):
        raise MissingProgram(f"Java is not installed, and {needed}.")
    said = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    if not (version := re.search(r'version "((\d+)[^"]*)', said)):
        raise MissingProgram(f"{needed}, and {java} does not run: {said.strip()}")
    if int(version[2]) < LEAST_JAVA:
        raise MissingProgram(f"{needed}, and {java} is {version[1]}. Put a newer one on PATH.")


def _resolve(folder: Path) -> None:
    instead = f"set {LIB_VARIABLE} to the lib folder of an IoTDB distribution"
    if not shutil.which("mvn"):
        raise MissingProgram(f"Maven is not installed. Install it to fetch IoTDB, or {instead}.")
    print(f"Fetching IoTDB {VERSION} with Maven into {folder} ", end="", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as project:
        Path(project, "pom.xml").write_text(_PROJECT)
        if reason := _run_maven(project):
            raise CommandError(
                f"Maven could not fetch IoTDB {VERSION}: {reason}\nTry again, or {instead}."
            )
        # Another process may have fetched them meanwhile.
        if not folder.is_dir():
            Path(project, "lib").rename(folder)


def _run_maven(project: str) -> str | None:
    """Shows progress. Returns why it failed, if it did."""
    command = ["mvn", "-B", "-U", _COPY_JARS, "-DincludeScope=runtime", "-DoutputDirectory=lib"]
    said, downloads = [], 0
    with subprocess.Popen(
        command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as maven:
        for line in maven.stdout or ():
            if "Downloaded from" in line:
                downloads += 1
                print("." * (downloads % 20 == 0), end="", flush=True)
            elif not line.startswith(("[INFO]", "[WARNING]")):
                said.append(line.replace("[ERROR]", ""))
    print()
    if not maven.returncode:
        return None
    return " ".join("".join(said).split())[:500] or f"exit status {maven.returncode}"
