"""The users' models on disk, in stock AINode's layout. Each comes or goes in one rename."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from ..api.errors import printable
from .files import Unusable
from .origin import Origin

_SCRATCH = ".ainode-batching-"


class UserFolders:
    def __init__(self, root: Path) -> None:
        self.root = root

    def model_ids(self) -> list[str]:
        folders = (each for each in self.root.glob("*") if each.is_dir())
        return sorted(f.name for f in folders if not f.name.startswith(("__pycache__", _SCRATCH)))

    def add(self, model_id: str, origin: Origin) -> None:
        """Raises OSError."""
        self.root.mkdir(parents=True, exist_ok=True)
        with self._scratch() as scratch:
            draft = scratch / model_id
            origin.copy_to(draft)
            for name in origin.stamps:
                with (draft / name).open("rb") as file:
                    os.fsync(file.fileno())
            # Stock AINode imports the folder as a package.
            (draft / "__init__.py").touch()
            draft.rename(self.root / model_id)

    def remove(self, model_id: str) -> None:
        """Raises OSError. A folder that is a link loses only the link."""
        if os.path.lexists(self.root / model_id):
            with self._scratch() as scratch:
                (self.root / model_id).rename(scratch / model_id)

    def remove_leftovers(self) -> None:
        """Of a node that was killed."""
        for scratch in self._scratch_parent().glob(f"{_SCRATCH}*"):
            shutil.rmtree(scratch, ignore_errors=True)

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        parent = self._scratch_parent()
        with tempfile.TemporaryDirectory("", _SCRATCH, parent, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def _scratch_parent(self) -> Path:
        # Stock takes any folder in the root for a model, but a rename cannot leave a file system.
        root = self.root.resolve()
        return root if os.path.ismount(root) else root.parent


def folder_at(uri: str) -> Path:
    """Raises Unusable."""
    match = re.fullmatch(
        r"file:(?://(?:localhost(?=/))?|(?=/[^/]))(.+)", uri.strip(), re.IGNORECASE
    )
    if not match:
        raise Unusable(
            f"The URI must be file:// and a folder on the AINode's machine, not '{printable(uri)}'."
        )
    # Stock takes the path as it is written, while a copied URI has %20 for a space.
    paths = [os.path.expanduser(path) for path in (match[1], urllib.parse.unquote(match[1]))]
    for path in filter(os.path.isdir, paths):
        return Path(path).absolute()
    raise Unusable(f"{printable(paths[0], 500)} is not a folder on the AINode's machine.")
