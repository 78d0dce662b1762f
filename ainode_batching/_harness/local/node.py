"""Runs a node in a scratch home folder, and fetches the models that it serves."""

from __future__ import annotations

import re
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from iotdb.ainode.core.inference.api.errors import describe
from iotdb.ainode.core.inference.families.registry import families
from iotdb.ainode.core.inference.store.downloads import download
from iotdb.ainode.core.inference.store.store import has_checkpoint
from iotdb.ainode.core.inference.telemetry.metrics import PREFIX
from iotdb.ainode.core.inference.tuning.derive import PROPERTIES_FILE
from iotdb.ainode.core.inference.wire.client import Client, Refused

from ..._cache import cache_folder
from ..._errors import CommandError
from .processes import LOOPBACK, Process, free_port, python_path

# A node fetches or copies every built-in model that it lacks, and we have no use for those.
NO_DOWNLOADS = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "no-cache"}
# This is longer than the node itself allows. A first load on a GPU compiles for minutes.
LOAD_PATIENCE_S = 660
_OVERLOAD_PATIENCE_S = 600
# We match the text, because CALL INFERENCE passes on a refusal's message but not its code.
_REFUSAL = re.compile(r"Overloaded: .*Retry in (\d+) s")
_Result = TypeVar("_Result")


def cached_model(model_id: str) -> Path:
    """Return a built-in model's folder, downloading it on first use."""
    folder = cache_folder() / "models" / model_id
    if not has_checkpoint(folder):
        family = families()[model_id]
        assert family.download
        repository = family.download.repository
        print(f"Fetching {repository} into {folder}", flush=True)
        try:
            download(family, folder)
        except Exception as error:
            raise CommandError(f"Cannot download {repository}: {describe(error)}") from None
    return folder


class LocalNode:
    """Runs `ainode-batching start` in a scratch home folder, on free ports.

    `models` maps the ids of built-in models to folders, whose files are linked into the home.
    Without `config_node_port`, the node joins no cluster.
    """

    def __init__(
        self,
        home: Path,
        models: Mapping[str, Path],
        properties: Mapping[str, object] | None = None,
        config_node_port: int | None = None,
        command: Sequence[str] = (sys.executable, "-m", "ainode_batching", "start", "--standalone"),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.home = home
        self.port = free_port()
        self.metrics_port = free_port()
        settings = {
            "ain_rpc_port": self.port,
            "ain_metric_prometheus_reporter_port": self.metrics_port,
            "ain_seed_config_node": f"{LOOPBACK}:{config_node_port or free_port()}",
            **(properties or {}),
        }
        (home / "conf").mkdir(parents=True, exist_ok=True)
        (home / PROPERTIES_FILE).write_text(
            "".join(f"{key}={value}\n" for key, value in settings.items())
        )
        for model_id, source in models.items():
            _link_files(source, home / "data/ainode/models/builtin" / model_id)
        self._command = [*command, "--home", str(home)]
        if not config_node_port:
            self._command.append("--no-cluster")
        self._env = {**NO_DOWNLOADS, "PYTHONPATH": python_path(), **(env or {})}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def launch(self) -> None:
        """Start the process, without waiting for it to serve."""
        self.process = Process("The node", self._command, self.home / "console.log", self._env)

    def start(self) -> None:
        """Start the process, and wait until it serves."""
        self.launch()
        earlier_starts = self.log().count("Serving on")
        try:
            self.process.wait_until(lambda: self.log().count("Serving on") > earlier_starts)
        except BaseException:
            self.process.stop()
            raise

    def client(self) -> Client:
        """Return a new client of the node's RPC port."""
        return Client(self.port)

    def load(self, model_id: str, device: str = "cpu") -> None:
        """Load a model on a device, and wait until it serves there."""

        def serving() -> bool:
            new_lines = self.log()[log_offset:]
            if "cannot be loaded" in new_lines:
                raise CommandError(new_lines)
            return model_id in client.loaded(device)

        log_offset = len(self.log())
        with self.client() as client:
            try:
                client.load(model_id, device)
            except Refused as refusal:
                raise CommandError(refusal.message) from None
            self.process.wait_until(serving, LOAD_PATIENCE_S)

    def log(self) -> str:
        """Return all that the node has printed, across restarts."""
        return self.process.log.read_text(errors="replace")

    def metric(self, name: str, **labels: str) -> float:
        """Return the sum of a metric's series that carry these labels. `name` has no prefix."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{LOOPBACK}:{self.metrics_port}/metrics", timeout=30) as page:
            metric_families = text_string_to_metric_families(page.read().decode())
        return sum(
            sample.value
            for family in metric_families
            for sample in family.samples
            if sample.name == PREFIX + name and labels.items() <= sample.labels.items()
        )


def wait_out_overload(call: Callable[[], _Result]) -> _Result:
    """Return `call()`, retrying when an overloaded node says to, over RPC or SQL.

    Any other error is raised at once.
    """
    give_up_s = time.monotonic() + _OVERLOAD_PATIENCE_S
    while True:
        try:
            return call()
        except Exception as error:
            refusal = _REFUSAL.search(str(error))
            if not refusal or time.monotonic() >= give_up_s:
                raise
            time.sleep(int(refusal[1]))


def _link_files(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.resolve().iterdir():
        if file.is_file() and not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
