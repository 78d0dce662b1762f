"""Fetches the built-in models. A file reaches its place only when it is whole and checked."""

from __future__ import annotations

import filecmp
import functools
import logging
import shutil
import threading
from pathlib import Path

from ..api.errors import describe
from ..batching.family import CONFIG_FILE, Download, ModelFamily
from . import durable
from .files import Unusable, digest_of, fault_of, read_config

_log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 5, 3600
_INCOMING = ".cache/incoming"


class Downloader:
    """Keeps trying, in the background, until one model's folder is whole."""

    def __init__(self, family: ModelFamily, folder: Path) -> None:
        self.fetching = False
        self.failure = ""
        """Why the last attempt failed."""
        self._family, self._folder = family, folder
        self._running, self._lock = False, threading.Lock()
        self._hurry = threading.Event()

    def mend(self) -> bool:
        """Returns whether a file is missing or damaged. If so, a download is under way."""
        with self._lock:
            damaged = fault_of(self._folder, self._family.files) is not None
            if damaged and not self._running:
                self._running, self.fetching, self.failure = True, True, ""
                threading.Thread(target=self._keep_trying, daemon=True).start()
        return damaged

    def hurry(self) -> None:
        """Cuts short the wait for the next attempt."""
        self._hurry.set()

    def _keep_trying(self) -> None:
        wait_s = _FIRST_RETRY_S
        while fault := self._next_fault():
            self._hurry.clear()
            if not self._attempt(fault):
                self._hurry.wait(wait_s)
                wait_s = min(2 * wait_s, _LONGEST_RETRY_S)

    def _next_fault(self) -> str | None:
        """With the lock, or damage that is found just as the thread ends would stay."""
        with self._lock:
            fault = fault_of(self._folder, self._family.files)
            self._running = self.fetching = fault is not None
        return fault

    def _attempt(self, fault: str) -> bool:
        name = self._family.name
        if not self.failure:
            _log.info("Downloading %s, since %s", name, fault.partition(". ")[0])
        try:
            download(self._family, self._folder)
        except Exception as error:
            # The hub's client wraps what the server or the network said in general advice.
            cause = error.__cause__ or error
            reason = str(error) if isinstance(error, Unusable) else describe(cause)
            # Once, or a machine with no internet would fill its log.
            if not self.failure:
                _log.error("%s is inactive, as its download failed: %s", name, reason)
            self.fetching, self.failure = False, reason
            return False
        self.failure = ""
        _log.info("%s is downloaded", name)
        return True


def download(family: ModelFamily, folder: Path) -> None:
    """Replaces what is missing or damaged, and nothing else."""
    assert family.download
    incoming = folder / _INCOMING
    for name in family.files:
        _fetch(family.download, name, incoming)
    wanted = [name for name in family.files if fault_of(folder, [name])]
    for name in set(family.files) - set(wanted):
        if not _same(name, folder, incoming):
            raise Unusable(
                f"{folder / name} is not the published file, so the published {wanted[0]} does "
                "not belong with it. Restore your own, or remove both."
            )
    for name in wanted:
        durable.sync(incoming / name)
        durable.move(incoming / name, folder / name)
    shutil.rmtree(incoming)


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
    """Copies a file from Hugging Face's cache, which the library fills, or serves offline."""
    from huggingface_hub import hf_hub_download

    fetch = functools.partial(hf_hub_download, source.repository, name, revision=revision)
    incoming.mkdir(parents=True, exist_ok=True)
    cached = fetch()
    shutil.copyfile(cached, incoming / name)
    if fault := _fault(source, name, incoming):
        # The cache would keep a bad copy for ever, unless it is told to replace it.
        try:
            shutil.copyfile(fetch(force_download=True), incoming / name)
        except Exception as error:
            raise Unusable(f"{fault} {cached} cannot be replaced: {describe(error)}") from None
        if fault := _fault(source, name, incoming):
            raise Unusable(fault)


def _fault(source: Download, name: str, folder: Path) -> str | None:
    if fault_of(folder, [name]):
        return f"{source.repository} sent a damaged {name}."
    if (expected := source.sha256.get(name)) and digest_of(folder / name) != expected:
        return f"{source.repository} sent a {name} whose SHA-256 is not {expected}."
    return None


def _same(name: str, ours: Path, published: Path) -> bool:
    if name == CONFIG_FILE:
        return read_config(ours) == read_config(published)
    return filecmp.cmp(ours / name, published / name, shallow=False)
