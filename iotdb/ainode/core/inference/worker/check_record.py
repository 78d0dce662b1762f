"""Remembers a passed self-check, so that the next load need not run the model's own library."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import logging
import platform
import sys
from pathlib import Path

from ..api import ModelFacts
from ..api.errors import describe
from ..store.durable import write_whole
from ..store.files import all_files, digest_of
from ..store.spec import ModelSpec

_log = logging.getLogger(__name__)

# Ours, and stock AINode's where it is the host.
_CODE = "iotdb.ainode.core"


class CheckRecord:
    """All that decides whether our executor matches the reference. Only a pass is written."""

    def __init__(self, file: Path, spec: ModelSpec, facts: ModelFacts) -> None:
        self._file = file
        self._digests = {
            "model files": _digest({n: digest_of(spec.folder / n) for n in all_files(spec.folder)}),
            "code": _digest([_code(), spec.loader, repr(facts)]),
            "libraries": _digest([sys.version, _libraries()]),
        }

    def why_check(self, device: str) -> str | None:
        """None if it has passed with all of this."""
        now = self._digests | {"device": _describe(device)}
        try:
            then = json.loads(self._file.read_bytes())
            changed = [name for name in now if then[name] != now[name]]
        except FileNotFoundError:
            return "it has not passed here before"
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return f"{self._file} is damaged"
        return f"the {' and the '.join(changed)} changed" if changed else None

    def write(self, device: str) -> None:
        try:
            write_whole(self._file, json.dumps(self._digests | {"device": _describe(device)}))
        except OSError as error:
            _log.warning("The next load repeats the self-check: %s", describe(error))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _code() -> list[str]:
    folders = map(Path, sys.modules[_CODE].__path__)
    return sorted({digest_of(file) for folder in folders for file in folder.rglob("*.py")})


def _libraries() -> list[str]:
    """All that are installed, since a model's library chooses what else it imports."""
    found = (package.metadata for package in importlib.metadata.distributions())
    return sorted({f"{metadata['Name']} {metadata['Version']}" for metadata in found})


def _describe(device: str) -> str:
    import torch

    if device == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
