from __future__ import annotations

import os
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
from .processes import LOOPBACK, Process, free_port

# A node fetches or copies every built-in model that it lacks, and we have no use for those.
NO_DOWNLOADS = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "no-cache"}
# Longer than the node itself allows. A first load on a GPU compiles for minutes.
LOAD_PATIENCE_S = 660
_OVERLOAD_PATIENCE_S = 600
# The text, since CALL INFERENCE passes on a refusal's message but not its code.
_REFUSAL = re.compile(r"Overloaded: .*Retry in (\d+) s")
_Result = TypeVar("_Result")


def cached_model(model_id: str) -> Path:
    """A built-in model's folder, downloaded once, with progress shown."""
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
    """`ainode-batching start` in a scratch home, on free ports."""

    def __init__(
        self,
        home: Path,
        models: Mapping[str, Path],
        properties: Mapping[str, object] | None = None,
        config_node_port: int | None = None,
        command: Sequence[str] = (sys.executable, "-m", "ainode_batching", "start", "--standalone"),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.home, self.port, self.metrics_port = home, free_port(), free_port()
        lines = {
            "ain_rpc_port": self.port,
            "ain_metric_prometheus_reporter_port": self.metrics_port,
            "ain_seed_config_node": f"{LOOPBACK}:{config_node_port or free_port()}",
            **(properties or {}),
        }
        (home / "conf").mkdir(parents=True, exist_ok=True)
        (home / PROPERTIES_FILE).write_text("".join(f"{k}={v}\n" for k, v in lines.items()))
        for model_id, source in models.items():
            folder = home / "data/ainode/models/builtin" / model_id
            folder.mkdir(parents=True, exist_ok=True)
            for file in source.resolve().iterdir():
                if file.is_file() and not (folder / file.name).exists():
                    (folder / file.name).symlink_to(file)
        self._command = [
            *command,
            "--home",
            str(home),
            *([] if config_node_port else ["--no-cluster"]),
        ]
        self._env = {**NO_DOWNLOADS, "PYTHONPATH": _inherited_path(), **(env or {})}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def launch(self) -> None:
        """Without waiting for it to serve."""
        self.process = Process("The node", self._command, self.home / "console.log", self._env)

    def start(self) -> None:
        self.launch()
        already = self.log().count("Serving on")
        try:
            self.process.wait_until(lambda: self.log().count("Serving on") > already)
        except BaseException:
            self.process.stop()
            raise

    def client(self) -> Client:
        return Client(self.port)

    def load(self, model_id: str, device: str = "cpu") -> None:
        def serving() -> bool:
            if "cannot be loaded" in (news := self.log()[seen:]):
                raise CommandError(news)
            return model_id in client.loaded(device)

        seen = len(self.log())
        with self.client() as client:
            try:
                client.load(model_id, device)
            except Refused as refusal:
                raise CommandError(refusal.message) from None
            self.process.wait_until(serving, LOAD_PATIENCE_S)

    def log(self) -> str:
        return self.process.log.read_text(errors="replace")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that carry these labels."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{LOOPBACK}:{self.metrics_port}/metrics", timeout=30) as page:
            families = text_string_to_metric_families(page.read().decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == PREFIX + name and labels.items() <= sample.labels.items()
        )


def wait_out_overload(call: Callable[[], _Result]) -> _Result:
    """Calls again when the node says to, over RPC or SQL. Any other error is raised at once."""
    give_up_s = time.monotonic() + _OVERLOAD_PATIENCE_S
    while True:
        try:
            return call()
        except Exception as error:
            refusal = _REFUSAL.search(str(error))
            if not refusal or time.monotonic() >= give_up_s:
                raise
            time.sleep(int(refusal[1]))


def _inherited_path() -> str:
    """The child works in another folder, where a checkout that is not installed cannot be seen."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join([*map(os.path.abspath, inherited), str(Path(__file__).parents[3])])
