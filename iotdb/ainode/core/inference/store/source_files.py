"""One version of a model's files, and how to copy exactly that version."""

from __future__ import annotations

import codecs
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..batching.family import CONFIG_FILE


@dataclass(frozen=True)
class SourceFiles:
    folder: Path
    stamps: Mapping[str, tuple[int, ...]]
    """By path within the folder. Any write to a file, or its replacement, changes its stamp."""

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> SourceFiles:
        """Those that exist."""
        stats = {name: os.stat(folder / name) for name in names if os.path.isfile(folder / name)}
        return cls(
            folder,
            {n: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats.items()},
        )

    def is_current(self) -> bool:
        try:
            return SourceFiles.of(self.folder, self.stamps) == self
        except OSError:
            return False

    def copy_to(self, target: Path) -> None:
        """The target appears whole or not at all, and one that exists is kept. Raises OSError."""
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


def _copy(source: Path, target: Path) -> None:
    if source.name == CONFIG_FILE:
        # Neither transformers nor stock AINode reads past a byte order mark.
        target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
    else:
        shutil.copy(source, target)
