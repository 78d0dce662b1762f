"""Earlier releases, taken from git's history, to test that what they left keeps working."""

import shutil
import subprocess

import pytest

from support.nodes import ROOT


def checkout(commit, folder):
    """Put that commit's source in `folder`. Returns the environment in which it is what runs."""
    command = ["git", "-C", ROOT, "archive", commit, "ainode_batching", "iotdb"]
    if (
        not shutil.which("git")
        or (archive := subprocess.run(command, capture_output=True)).returncode
    ):
        pytest.skip(f"this checkout lacks the history back to {commit}")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder)}
