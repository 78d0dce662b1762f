"""IoTDB's official jars, resolved with Maven and cached."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from ..._cache import cache_folder
from .processes import LocalError

VERSION = "2.0.10"
# The newest release that some Maven mirrors carry whole. It has AINode membership and CALL
# INFERENCE, but neither FORECAST nor the model statements.
OLDER_VERSION = "2.0.1-beta"
LIB_VARIABLE = "IOTDB_LIB"

_TRY_AGAIN_AFTER_S = 24 * 3600
_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1"
_PROJECT = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>iotdb-runtime</artifactId><version>1</version>
  <packaging>pom</packaging>
  <repositories>
    {switched_off}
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
_SWITCHED_OFF = """<repository>
  <id>{id}</id><url>{repository}</url>
  <releases><enabled>false</enabled></releases><snapshots><enabled>false</enabled></snapshots>
</repository>"""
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


class MissingProgram(LocalError):
    def __init__(self, program: str, message: str) -> None:
        super().__init__(message)
        self.program = program


@dataclass(frozen=True)
class Release:
    jars: Path
    problem: str | None = None
    """Why it is the older release. None if it is not."""


def newest_release() -> Release:
    """The release we are built for if its jars can be had, else the older one."""
    note = cache_folder() / f"iotdb-{VERSION}.unresolved"
    at_hand = os.environ.get(LIB_VARIABLE) or _cached(VERSION).is_dir()
    if not at_hand and note.is_file() and time.time() - note.stat().st_mtime < _TRY_AGAIN_AFTER_S:
        return Release(iotdb_jars(OLDER_VERSION), note.read_text(encoding="utf-8"))
    try:
        jars = iotdb_jars()
    except UnresolvedJars as error:
        release = Release(iotdb_jars(OLDER_VERSION), str(error))
        # Only now, so that being offline once is not remembered.
        note.write_text(str(error), encoding="utf-8")
        return release
    is_older = (jars / f"iotdb-confignode-{OLDER_VERSION}.jar").exists()
    return Release(jars, f"{LIB_VARIABLE} holds {OLDER_VERSION}." if is_older else None)


def iotdb_jars(version: str = VERSION) -> Path:
    """A folder of jars that runs both nodes: $IOTDB_LIB if it is set, else Maven's."""
    if not shutil.which("java"):
        raise MissingProgram("java", "Java is not installed (IoTDB needs JDK 17).")
    if given := os.environ.get(LIB_VARIABLE):
        if not any(Path(given).glob("iotdb-confignode*.jar")):
            raise LocalError(f"{LIB_VARIABLE}={given} holds no iotdb-confignode jar.")
        return Path(given).resolve()
    folder = _cached(version)
    if not folder.is_dir():
        _resolve(version, folder)
    return folder


def _cached(version: str) -> Path:
    return cache_folder() / f"iotdb-{version}"


def _resolve(version: str, folder: Path) -> None:
    if not shutil.which("mvn"):
        raise MissingProgram("mvn", "Maven is not installed, so IoTDB's jars cannot be fetched.")
    print(f"Fetching IoTDB {version} with Maven into {folder} ", end="", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        project, repository = Path(scratch), Path(scratch) / "repository"
        parent = repository / f"org/apache/iotdb/iotdb-core/{version}/iotdb-core-{version}.pom"
        parent.parent.mkdir(parents=True)
        parent.write_text(_EMPTY_PARENT.format(version=version))
        switched_off = "".join(
            _SWITCHED_OFF.format(id=name, repository=repository.as_uri())
            for name in _third_party_repositories(version, project)
        )
        (project / "pom.xml").write_text(
            _PROJECT.format(
                version=version, repository=repository.as_uri(), switched_off=switched_off
            )
        )
        _maven(version, project, "copy-dependencies", "includeScope=runtime", "outputDirectory=lib")
        print()
        (project / "lib").rename(folder)


def _third_party_repositories(version: str, project: Path) -> list[str]:
    """Those that IoTDB's POM adds. We need nothing from them, but Maven would ask them."""
    artifact = f"org.apache.iotdb:iotdb-parent:{version}:pom"
    _maven(version, project, "copy", f"artifact={artifact}", f"outputDirectory={project}")
    pom = ElementTree.parse(project / f"iotdb-parent-{version}.pom")
    names = [name.text for name in pom.iterfind("{*}repositories/{*}repository/{*}id")]
    return [name for name in names if name and name != "central"]


def _maven(version: str, project: Path, goal: str, *properties: str) -> None:
    command = ["mvn", "-B", "-U", f"{_PLUGIN}:{goal}", *(f"-D{each}" for each in properties)]
    errors, downloads = [], 0
    with subprocess.Popen(
        command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as maven:
        for line in maven.stdout or ():
            if "Downloaded from" in line:
                downloads += 1
                print("." * (downloads % 20 == 0), end="", flush=True)
            elif "ERROR" in line:
                errors.append(line)
    if maven.returncode:
        print()
        reason = errors[0].partition("Could not resolve")[2] or errors[0] if errors else ""
        raise UnresolvedJars(
            f"Maven could not resolve IoTDB {version}: {reason.strip()[:330]} ... "
            f"Set {LIB_VARIABLE} to the lib folder of an IoTDB {version} distribution."
        )
