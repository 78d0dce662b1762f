"""The models' files on a worker's own disk. A file has its name only once its digest is right."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from iotdb.ainode.core.inference.store.files import digest_of

KEPT_DAYS = 30
_DRAFT, _DRAFT_KEPT_S = ".incoming", 3600


class ModelCache:
    """One folder for each set of files, named by their digests."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._in_use: set[Path] = set()

    def lacking(self, name: str, digests: Mapping[str, str]) -> tuple[str, list[str]]:
        """The folder for these files, called `name`, and those that are missing or damaged."""
        key = hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()
        folder = self._root / key / name
        folder.mkdir(parents=True, exist_ok=True)
        folder.parent.touch()
        self._in_use.add(folder.parent)
        self._clear_out()
        found = {n: digest_of(folder / n) for n in digests if (folder / n).is_file()}
        return str(folder), [n for n in digests if found.get(n) != digests[n]]

    def write(self, draft: str, chunk: bytes) -> None:
        """`draft` is any name that no other transfer has."""
        with (self._root / f"{draft}{_DRAFT}").open("ab") as opened:
            opened.write(chunk)

    def accept(self, draft: str, folder: str, name: str, digest: str) -> None:
        received, file = self._root / f"{draft}{_DRAFT}", Path(folder, name)
        if digest_of(received) != digest:
            received.unlink()
            raise OSError(f"{name} arrived with another digest than it was sent with")
        file.parent.mkdir(parents=True, exist_ok=True)
        received.replace(file)

    def _clear_out(self) -> None:
        """Folders that nobody has asked for of late, and what broken transfers left."""
        for entry in set(self._root.iterdir()) - self._in_use:
            # Another AINode may be using this machine too.
            with contextlib.suppress(OSError):
                age_s = time.time() - entry.stat().st_mtime
                if entry.suffix == _DRAFT and age_s > _DRAFT_KEPT_S:
                    entry.unlink()
                elif age_s > KEPT_DAYS * 86_400:
                    shutil.rmtree(entry)
