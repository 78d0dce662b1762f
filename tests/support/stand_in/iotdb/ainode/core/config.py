import os
from pathlib import Path
from types import SimpleNamespace


class _Config:
    """Reads the file as naively as stock does, and has a getter and a setter for everything."""

    def __init__(self):
        file = Path(os.environ["IOTDB_AINODE_HOME"], "conf", "iotdb-ainode.properties")
        self._values = {"ainode_id": 0}
        for line in file.read_text(errors="replace").splitlines():
            key, _, text = line.partition("=")
            number = text.replace(".", "", 1).isdigit()
            self._values[key] = float(text) if number else text

    def get_ain_target_config_node_list(self):
        ip, _, port = self._values.get("ain_seed_config_node", "").partition(":")
        return SimpleNamespace(ip=ip, port=port)

    def __getattr__(self, name):
        if name.startswith("set_"):
            return lambda value: self._values.update({name[4:]: value})
        return lambda: self._values.get(name.removeprefix("get_"))


_CONFIG = _Config()


class AINodeDescriptor:
    def get_config(self):
        return _CONFIG
