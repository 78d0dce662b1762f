"""The names in stock AINode that we rely on, and its configuration."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Mapping
from typing import Any

from ...api.errors import describe
from ...node.errors import StartError
from ...tuning import keys
from ...tuning.settings import Settings

_log = logging.getLogger(__name__)

_CORE = "iotdb.ainode.core"
SEAMS = (
    "config:AINodeDescriptor",
    "model.model_info:BUILTIN_HF_TRANSFORMERS_MODEL_MAP",
    "model.model_info:ModelInfo",
    "model.model_constants:ModelStates",
    "inference.pipeline.pipeline_loader:load_pipeline",
)

_PATH_KEYS = (
    "ain_system_dir",
    "ain_models_dir",
    "ain_logs_dir",
    "ain_thrift_ssl_cert_file",
    "ain_thrift_ssl_key_file",
)
_PLAIN_KEYS = (
    "cluster_name",
    "ain_seed_config_node",
    "ain_rpc_address",
    "ain_rpc_port",
    "ain_models_builtin_dir",
    "ain_thrift_compression_enabled",
    "ain_internal_ssl_enabled",
    *(
        f"ain_cluster_ingress_{n}"
        for n in ("address", "port", "username", "password", "ssl_enabled")
    ),
    keys.RATIO,
    keys.INTERVAL,
    keys.EXTRA_MEMORY,
    keys.MEMORY_MAP,
    keys.MAX_HORIZON,
)
_NOT_IN_STOCKS_FILE = ("ain_internal_ssl_enabled", keys.MAX_HORIZON)
_ACCESSORS = {"ain_seed_config_node": "ain_target_config_node_list"}


def module(name: str) -> Any:
    return importlib.import_module(f"{_CORE}.{name}")


def attach(settings: Settings) -> dict[str, Any]:
    """Import stock AINode and give it our settings. Returns them, for `configure` in a pool.

    Raises StartError, naming what is missing, if this is not the AINode we know.
    """
    # Stock reads this when it is imported.
    os.environ["IOTDB_AINODE_HOME"] = str(settings.home)
    for seam in SEAMS:
        module_name, _, name = seam.partition(":")
        try:
            getattr(module(module_name), name)
        except Exception as error:
            raise StartError(
                f"Stock AINode is installed, but {_CORE}.{module_name}.{name} cannot be used "
                f"({describe(error)}). The plugin needs AINode 2.0.10; or start with --standalone."
            ) from error
    values = {key: settings[key] for key in _PLAIN_KEYS if settings[key] not in (None, {})}
    values |= {key: str(settings.path(key)) for key in _PATH_KEYS if settings[key]}
    try:
        misread = [key for key in _PLAIN_KEYS + _PATH_KEYS if _is_misread(key, settings)]
        configure(values)
    except AttributeError as error:
        raise StartError(f"Stock AINode's config is not that of 2.0.10: {error}") from error
    if misread:
        _log.warning(
            "Stock AINode's own parser misreads %s in this file. The plugin has given it the right "
            "values, but stock would not get them if it were started alone",
            ", ".join(misread),
        )
    return values


def configure(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        getattr(config(), f"set_{_ACCESSORS.get(key, key)}")(value)


def config() -> Any:
    return module("config").AINodeDescriptor().get_config()


def _is_misread(key: str, settings: Settings) -> bool:
    if key not in settings.written or key in _NOT_IN_STOCKS_FILE:
        return False
    theirs = getattr(config(), f"get_{_ACCESSORS.get(key, key)}")()
    if key == "ain_seed_config_node":
        theirs = f"{theirs.ip}:{theirs.port}"
    return theirs != settings[key]
