"""Fetches the built-in models. A file reaches its place only when it is whole and checked."""

from __future__ import annotations

import contextlib
import filecmp
import logging
import shutil
import threading
from pathlib import Path

from ..api.errors import describe
from ..api.units import size_text
from ..batching.family import CONFIG_FILE, Download, ModelFamily
from . import durable
from .files import Unusable, file_sha256, find_fault, read_config

_log = logging.getLogger(__name__)

# The wait after a failed download doubles each time.
_FIRST_RETRY_S = 5
_LONGEST_RETRY_S = 3600
_INCOMING_FOLDER = ".cache/incoming"
_STOCK_PARTIAL_FILES = ".cache/huggingface/download/*.incomplete"


class Downloader:
    """Keeps trying, in the background, until one model's folder is whole."""

    def __init__(self, family: ModelFamily, folder: Path) -> None:
        self.fetching = False
        self.failure = ""
        """Why the last attempt failed."""
        self._family = family
        self._folder = folder
        self._running = False
        self._lock = threading.Lock()
        self._retry_requested = threading.Event()

    def start_if_damaged(self) -> bool:
        """Make sure a download runs if a file is missing or damaged, and return whether one is."""
        with self._lock:
            damaged = find_fault(self._folder, self._family.files) is not None
            if damaged and not self._running:
                self._running = True
                self.fetching = True
                self.failure = ""
                threading.Thread(target=self._keep_trying, daemon=True).start()
        return damaged

    def retry_now(self) -> None:
        """Cut short the wait for the next attempt."""
        self._retry_requested.set()

    def _keep_trying(self) -> None:
        wait_s = _FIRST_RETRY_S
        while fault := self._check_folder():
            self._retry_requested.clear()
            if not self._attempt(fault):
                self._retry_requested.wait(wait_s)
                wait_s = min(2 * wait_s, _LONGEST_RETRY_S)

    def _check_folder(self) -> str | None:
        """Return what is wrong with the files, or None, which marks the download as ended."""
        # Without the lock, damage that is found just as the thread ends would start no download.
        with self._lock:
            fault = find_fault(self._folder, self._family.files)
            self._running = self.fetching = fault is not None
        return fault

    def _attempt(self, fault: str) -> bool:
        """Try one download, and return whether it succeeded."""
        name = self._family.name
        if not self.failure:
            _log.info("Downloading %s, since %s", name, fault.partition(". ")[0])
        try:
            download(self._family, self._folder)
        except Exception as error:
            # The hub's client wraps what the server or the network said in general advice.
            cause = error.__cause__ or error
            reason = str(error) if isinstance(error, Unusable) else describe(cause)
            # This is logged once, or a machine with no internet would fill its log.
            if not self.failure:
                _log.error("%s is inactive, as its download failed: %s", name, reason)
            self.failure = reason
            self.fetching = False
            return False
        self.failure = ""
        _log.info("%s is downloaded", name)
        return True


def remove_partial_downloads(folder: Path) -> None:
    """Free the disk of what a killed node, or stock AINode, had fetched of a model's files."""
    shutil.rmtree(folder / _INCOMING_FOLDER, ignore_errors=True)
    with contextlib.suppress(OSError):
        for partial in folder.glob(_STOCK_PARTIAL_FILES):
            partial.unlink()


def download(family: ModelFamily, folder: Path) -> None:
    """Replace what is missing or damaged, and nothing else. A failure leaves no file behind."""
    assert family.download
    incoming = folder / _INCOMING_FOLDER
    try:
        incoming.mkdir(parents=True, exist_ok=True)
        for name in family.files:
            _fetch(family.download, name, incoming)
        _install(family, incoming, folder)
    finally:
        shutil.rmtree(incoming, ignore_errors=True)


def _install(family: ModelFamily, incoming: Path, folder: Path) -> None:
    """Move the downloaded files into place, where the folder's own are missing or damaged."""
    damaged_files = [name for name in family.files if find_fault(folder, [name])]
    if not damaged_files:
        # The user has restored them meanwhile.
        return
    for name in set(family.files) - set(damaged_files):
        if not _matches_published(name, folder, incoming):
            raise Unusable(
                f"{folder / name} is not the published file, so the published "
                f"{damaged_files[0]} does not belong with it. Restore your own, or remove both."
            )
    for name in damaged_files:
        durable.sync(incoming / name)
        durable.move(incoming / name, folder / name)


def _fetch(source: Download, name: str, incoming: Path) -> None:
    revisions = [source.revision]
    # A mirror may hold only the newest revision, which will do if the digest proves it the same.
    if source.revision != "main" and name in source.sha256:
        revisions.append("main")
    for revision in revisions:
        try:
            _fetch_revision(source, name, revision, incoming)
            return
        except Exception as error:
            failure = error
    raise failure


def _fetch_revision(source: Download, name: str, revision: str, incoming: Path) -> None:
    """Take the file from Hugging Face's cache if that has it whole, or else from the hub."""
    import huggingface_hub as hub

    # A pinned revision never changes, so the hub need not be asked about it.
    if revision != "main" and _copy_from_cache(source, name, revision, incoming):
        return
    try:
        url = hub.hf_hub_url(source.repository, name, revision=revision)
        published = hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:
        if _copy_from_cache(source, name, revision, incoming):
            return
        raise
    if _copy_from_cache(source, name, published.commit_hash or revision, incoming):
        return
    _require_room(name, published.size or 0, incoming)
    # Without force, the library would copy the cached file that has just been found damaged.
    hub.hf_hub_download(
        source.repository, name, revision=revision, local_dir=incoming, force_download=True
    )
    if fault := _download_fault(source, name, incoming):
        raise Unusable(fault)


def _copy_from_cache(source: Download, name: str, revision: str, incoming: Path) -> bool:
    """Return whether the cache had a whole copy. Nothing is written to the cache."""
    from huggingface_hub import try_to_load_from_cache

    (incoming / name).unlink(missing_ok=True)
    cached = try_to_load_from_cache(source.repository, name, revision=revision)
    if not isinstance(cached, str) or _download_fault(source, name, Path(cached).parent):
        return False
    _require_room(name, Path(cached).stat().st_size, incoming)
    shutil.copyfile(cached, incoming / name)
    return True


def _require_room(name: str, size_bytes: int, incoming: Path) -> None:
    free_bytes = shutil.disk_usage(incoming).free
    if size_bytes > free_bytes:
        raise Unusable(
            f"{name} has {size_text(size_bytes)}, but the disk of ain_models_dir has only "
            f"{size_text(free_bytes)} free. Make room there."
        )


def _download_fault(source: Download, name: str, folder: Path) -> str | None:
    if find_fault(folder, [name]):
        return f"{source.repository} sent a damaged {name}."
    if (expected := source.sha256.get(name)) and file_sha256(folder / name) != expected:
        return f"{source.repository} sent a {name} whose SHA-256 is not {expected}."
    return None


def _matches_published(name: str, folder: Path, published: Path) -> bool:
    if name == CONFIG_FILE:
        return read_config(folder) == read_config(published)
    return filecmp.cmp(folder / name, published / name, shallow=False)
