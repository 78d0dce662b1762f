"""Describes one version of a model, and gives its pools a copy of exactly that version's files."""

from __future__ import annotations

import codecs
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import threading
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..api import ModelFacts
from ..batching.family import CONFIG_FILE

_VERSION_DIGITS = 16


@dataclass(frozen=True)
class SourceFiles:
    """A model's files, as they were when they were read."""

    folder: Path
    stamps: Mapping[str, tuple[int, ...]]
    """Each file's inode, size and times, by its relative path. Any write changes the stamp."""

    @classmethod
    def from_folder(cls, folder: Path, names: Iterable[str]) -> SourceFiles:
        """Stamp those of the named files that exist."""
        stamps = {}
        for name in names:
            if os.path.isfile(folder / name):
                info = os.stat(folder / name)
                stamps[name] = (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        return cls(folder, stamps)

    def is_current(self) -> bool:
        """Return whether no file has changed since it was stamped."""
        try:
            return SourceFiles.from_folder(self.folder, self.stamps) == self
        except OSError:
            return False

    def copy_to(self, target: Path) -> None:
        """Copy the files to the folder `target`, unless that exists. Raises OSError.

        The folder appears whole or not at all.
        """
        if target.exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            for name in self.stamps:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                _copy(self.folder / name, draft / name)
            if not self.is_current():
                raise OSError(f"the files in {self.folder} changed while they were read; try again")
            try:
                draft.rename(target)
            except OSError:
                # The model's pool on another device may have been quicker.
                if not target.exists():
                    raise


@dataclass(frozen=True)
class ModelSpec:
    """All that the engine and a pool need to know in order to load a model."""

    model_id: str
    folder: Path
    candidate_facts: tuple[ModelFacts, ...]
    """The facts that may describe the model, in the order in which a pool tries them.

    Most models have one set. A user's pipeline for a known architecture has two. The first is the
    architecture's, which a pool keeps only if our executor agrees with the pipeline. The last is
    the DeclaredFacts of the pipeline itself, which the pool falls back to.
    """
    weight_bytes: int = 0
    loader: str | None = None
    """`module:function`, called as (model_id, device, **arguments) for the host's pipeline."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    origin: SourceFiles | None = None
    """What the first pool copies to `folder`, if that does not exist yet."""
    family: str | None = None
    """The family's name, by which another machine finds its own way to run the model."""

    @functools.cached_property
    def version(self) -> str:
        """A text that survives a restart, and changes with any write to the model's files."""
        stamps = sorted(self.origin.stamps.items()) if self.origin else []
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:_VERSION_DIGITS]

    def copy_files(self) -> None:
        """Copy the model's files to `folder`, unless a pool already has. Raises OSError."""
        if self.origin:
            self.origin.copy_to(self.folder)


def record_file(root: Path, model_id: str, device_id: str) -> Path:
    """Return the file that records a passed self-check. Each model has a folder of these."""
    return root / "self_checks" / model_id / f"{device_id}.json"


class PoolCopies:
    """Pins a model's pools to a private copy of its files, which the first of them makes.

    Whatever then happens to the model's folder, a pool that restarts or joins reads the same config
    and weights. A link would not do, since `cp` overwrites a file in place.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._pinned: dict[str, ModelSpec] = {}
        self.clear()

    def pin(self, spec: ModelSpec) -> ModelSpec:
        """Return the spec with the folder of its private copy.

        Call it only while the model has no pool, since it deletes a copy of any other version.
        """
        if spec.origin is None:
            return spec
        pinned = self._pinned.get(spec.model_id)
        if pinned is None or pinned.origin != spec.origin:
            self.discard(spec.model_id)
            folder = self._root / uuid.uuid4().hex / spec.folder.name
            arguments = {**spec.arguments, "folder": str(folder)}
            pinned = replace(spec, folder=folder, arguments=arguments)
            self._pinned[spec.model_id] = pinned
        return pinned

    def discard(self, model_id: str) -> None:
        """Delete the model's copy in the background, if it has one."""
        if pinned := self._pinned.pop(model_id, None):
            # Freeing a large file would hold up the event loop.
            delete = functools.partial(shutil.rmtree, pinned.folder.parent, ignore_errors=True)
            threading.Thread(target=delete).start()

    def clear(self) -> None:
        """Delete all copies. Call it only while no pool runs."""
        self._pinned.clear()
        shutil.rmtree(self._root, ignore_errors=True)


def _copy(source: Path, target: Path) -> None:
    if source.name == CONFIG_FILE:
        # Neither transformers nor stock AINode reads past a byte order mark.
        target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
    else:
        # The copy's permissions follow the umask, whoever could read the source.
        shutil.copyfile(source, target)
        if source.stat().st_mode & stat.S_IXUSR:
            target.chmod(target.stat().st_mode | stat.S_IXUSR)
