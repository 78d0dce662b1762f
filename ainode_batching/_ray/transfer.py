"""Sends a machine the files of a model that its cache lacks."""

from __future__ import annotations

import asyncio
import functools
import uuid
from pathlib import Path
from typing import Any

from iotdb.ainode.core.inference.store.files import all_files, digest_of

# Small enough for the least object store that Ray allows, with several machines loading at once.
_CHUNK_BYTES = 4 * 1024**2


async def send_missing(folder: Path, cache: Any) -> tuple[str, int]:
    """`cache` is an actor's handle. Returns the folder there, and the bytes that were sent."""
    digests = await asyncio.to_thread(_digests, folder)
    there, lacking = await cache.lacking.remote(folder.name, digests)
    sent = 0
    for name in lacking:
        size, draft = (folder / name).stat().st_size, uuid.uuid4().hex
        with (folder / name).open("rb") as file:
            for _ in range(0, max(size, 1), _CHUNK_BYTES):
                chunk = await asyncio.to_thread(file.read, _CHUNK_BYTES)
                await cache.write.remote(draft, chunk)
        await cache.accept.remote(draft, there, name, digests[name])
        sent += size
    return there, sent


@functools.lru_cache(maxsize=256)
def _digests(folder: Path) -> dict[str, str]:
    """Of the pools' private copy, which never changes."""
    return {name: digest_of(folder / name) for name in all_files(folder)}
