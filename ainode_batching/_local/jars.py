"""IoTDB's official jars, resolved with Maven and cached."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from .processes import LocalError, cache_folder

VERSION = "2.0.10"
LIB_VARIABLE = "IOTDB_LIB"

_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_PROJECT = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>iotdb-runtime</artifactId><version>1</version>
  <packaging>pom</packaging>
  <repositories>
    <repository><id>central</id><url>https://repo.maven.apache.org/maven2</url></repository>
    <repository>
      <id>iotdb-core-stand-in</id><url>{repository}</url>
      <releases><checksumPolicy>ignore</checksumPolicy></releases>
    </repository>
  </repositories>
  <dependencyManagement><dependencies><dependency>
    <groupId>org.apache.iotdb</groupId><artifactId>iotdb-parent</artifactId>
    <version>{version}</version><type>pom</type><scope>import</scope>
  </dependency></dependencies></dependencyManagement>
  <dependencies><dependency>
    <groupId>org.apache.iotdb</groupId><artifactId>iotdb-confignode</artifactId>
    <version>{version}</version>
  </dependency></dependencies>
</project>
"""
# The jars name iotdb-core as their parent. It only lists modules, and some mirrors lack it.
_EMPTY_PARENT = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>org.apache.iotdb</groupId><artifactId>iotdb-parent</artifactId>
    <version>{version}</version>
  </parent>
  <artifactId>iotdb-core</artifactId><packaging>pom</packaging>
</project>
"""


class UnresolvedJars(LocalError):
    """Maven ran, and its repositories did not give it every jar."""


def iotdb_jars(version: str = VERSION) -> Path:
    """A folder of jars that runs both nodes: $IOTDB_LIB if it is set, else Maven's."""
    if not shutil.which("java"):
        raise LocalError("Java is not installed (IoTDB needs JDK 17).")
    if given := os.environ.get(LIB_VARIABLE):
        if not any(Path(given).glob("iotdb-confignode*.jar")):
            raise LocalError(f"{LIB_VARIABLE}={given} holds no iotdb-confignode jar.")
        return Path(given).resolve()
    folder = cache_folder() / f"iotdb-{version}"
    if not folder.is_dir():
        _resolve(version, folder)
    return folder


def _resolve(version: str, folder: Path) -> None:
    if not shutil.which("mvn"):
        raise LocalError("Maven is not installed, so IoTDB's jars cannot be fetched.")
    print(f"Fetching IoTDB {version} with Maven into {folder} ", end="", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        project, repository = Path(scratch), Path(scratch) / "repository"
        parent = repository / f"org/apache/iotdb/iotdb-core/{version}/iotdb-core-{version}.pom"
        parent.parent.mkdir(parents=True)
        parent.write_text(_EMPTY_PARENT.format(version=version))
        (project / "pom.xml").write_text(
            _PROJECT.format(version=version, repository=repository.as_uri())
        )
        command = ["mvn", "-B", "-U", _COPY, "-DincludeScope=runtime", "-DoutputDirectory=lib"]
        errors = []
        with subprocess.Popen(
            command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as maven:
            for line in maven.stdout or ():
                if "Downloaded from" in line:
                    print(".", end="", flush=True)
                elif "ERROR" in line:
                    errors.append(line)
        print()
        if maven.returncode:
            reason = errors[0].partition("Could not resolve")[2] or errors[0] if errors else ""
            raise UnresolvedJars(
                f"Maven could not resolve IoTDB {version}: {reason.strip()[:330]} ... "
                f"Set {LIB_VARIABLE} to the lib folder of an IoTDB {version} distribution."
            )
        (project / "lib").rename(folder)
