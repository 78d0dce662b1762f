from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from iotdb.ainode.core.inference.telemetry.client_logs import silence_client_logs

from ..._sql.query import query
from .processes import LOOPBACK, Process, free_port

_ALL = -1
_OPENED = ("util.concurrent", "lang", "util", "nio", "io", "net")
_OTHER_PORTS = (
    "cn_consensus_port",
    "dn_internal_port",
    "dn_mpp_data_exchange_port",
    "dn_schema_region_consensus_port",
    "dn_data_region_consensus_port",
)
_LOGBACK = """<configuration>
  <appender name="console" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%d %level %logger{0} %msg%n</pattern></encoder>
  </appender>
  <root level="INFO"><appender-ref ref="console"/></root>
</configuration>
"""


class LocalCluster:
    """One real ConfigNode and one real DataNode, on free loopback ports."""

    def __init__(
        self, home: Path, jars: Path, properties: Mapping[str, object] | None = None
    ) -> None:
        self._home, self._jars = home, jars
        self._processes: list[Process] = []
        self.config_node_port, self.sql_port = free_port(), free_port()
        seed = f"{LOOPBACK}:{self.config_node_port}"
        lines = {
            "cn_seed_config_node": seed,
            "dn_seed_config_node": seed,
            "cn_internal_port": self.config_node_port,
            "dn_rpc_port": self.sql_port,
            **{name: free_port() for name in _OTHER_PORTS},
            **dict.fromkeys(
                ("cn_internal_address", "dn_internal_address", "dn_rpc_address"), LOOPBACK
            ),
            "disk_space_warning_threshold": 0.001,
            **(properties or {}),
        }
        conf = home / "conf"
        conf.mkdir(parents=True, exist_ok=True)
        (conf / "iotdb-system.properties").write_text(
            "".join(f"{k}={v}\n" for k, v in lines.items())
        )
        (conf / "logback.xml").write_text(_LOGBACK)
        silence_client_logs()

    def __enter__(self) -> Self:
        try:
            config_node = self._start("ConfigNode", "confignode.service.ConfigNode", "256m")
            config_node.wait_until(lambda: "successfully started" in config_node.log.read_text())
            data_node = self._start("DataNode", "db.service.DataNode", "1g")
            data_node.wait_until(lambda: self.node_states().get("DataNode") == "Running")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # The data is scratch, so there is nothing to flush.
        for process in reversed(self._processes):
            process.stop(patience_s=0)

    def tree_session(self) -> Any:
        from iotdb.Session import Session

        session = Session(LOOPBACK, self.sql_port, enable_redirection=False)
        session.open()
        return session

    def table_session(self, database: str | None = None) -> Any:
        from iotdb.table_session import TableSession, TableSessionConfig

        urls = [f"{LOOPBACK}:{self.sql_port}"]
        return TableSession(TableSessionConfig(urls, database=database, enable_redirection=False))

    def node_states(self) -> dict[str, str]:
        session = self.tree_session()
        try:
            nodes = query(session, "SHOW CLUSTER")
        finally:
            session.close()
        return dict(zip(nodes["NodeType"], nodes["Status"], strict=True))

    def remove_ainode(self) -> None:
        """Frees the cluster's one place for an AINode. Older releases have no SQL for this."""
        if "AINode" not in self.node_states():
            return
        from thrift.protocol.TBinaryProtocol import TBinaryProtocol
        from thrift.transport.TSocket import TSocket
        from thrift.transport.TTransport import TFramedTransport

        from iotdb.thrift.confignode import IConfigNodeRPCService, ttypes

        transport = TFramedTransport(TSocket(LOOPBACK, self.config_node_port))
        transport.open()
        with contextlib.closing(transport):
            client = IConfigNodeRPCService.Client(TBinaryProtocol(transport))
            (node,) = client.getAINodeConfiguration(_ALL).aiNodeConfigurationMap.values()
            client.removeAINode(ttypes.TAINodeRemoveReq(node.location))
        self._processes[0].wait_until(lambda: "AINode" not in self.node_states())

    def _start(self, name: str, main_class: str, heap: str) -> Process:
        home, conf = self._home, self._home / "conf"
        command = [
            "java",
            f"-Xmx{heap}",
            # Only a ceiling. Each data region takes its own buffers, and 512m holds few databases.
            "-XX:MaxDirectMemorySize=2g",
            "-XX:+UseSerialGC",
            # Quicker to warm up, which suits a cluster that lives for a minute.
            "-XX:TieredStopAtLevel=1",
            *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED),
            "-Dfile.encoding=UTF-8",
            "-Dsun.jnu.encoding=UTF-8",
            f"-Dlogback.configurationFile={conf / 'logback.xml'}",
            *(f"-D{part}_HOME={home}" for part in ("CONFIGNODE", "IOTDB", "TSFILE")),
            *(f"-D{part}_CONF={conf}" for part in ("CONFIGNODE", "IOTDB", "TSFILE")),
            *("-cp", str(self._jars / "*"), f"org.apache.iotdb.{main_class}", "-s"),
        ]
        self._processes.append(Process(f"The {name}", command, home / f"{name}.log"))
        return self._processes[-1]
