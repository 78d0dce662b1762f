import os
import shutil

import pytest

ALL_EXPECTED = bool(os.environ.get("AINODE_TESTS_REQUIRE_PROGRAMS"))


def require(*programs):
    """Skips the test if one is missing, or fails it where all of them are expected."""
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if ALL_EXPECTED else pytest.skip
        stop(f"needs {' and '.join(missing)}: not on PATH, and not fetched by `make test`")
