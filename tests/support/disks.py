"""A real file system that is easy to fill."""

import contextlib
import subprocess

import pytest


@contextlib.contextmanager
def small_disk(folder, mib):
    """Mount a file system of `mib` MiB on a new folder. Without root, the test skips."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={mib}m", "none", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a file system cannot be mounted here")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
