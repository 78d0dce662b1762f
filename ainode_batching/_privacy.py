"""Who may read the weights, logs and reports that a command writes."""

from __future__ import annotations

import os
import re

from ._errors import CommandError

UMASK_VARIABLE = "AINODE_UMASK"
_OWNER_ONLY = "077"


def restrict_new_files() -> None:
    """Make the new files of this process and its children private, or apply AINODE_UMASK if set.

    Raises CommandError.
    """
    text = os.environ.get(UMASK_VARIABLE, "").strip() or _OWNER_ONLY
    if not re.fullmatch("0{1,2}[0-7]{2}", text):
        raise CommandError(
            f"{UMASK_VARIABLE} is {text!r}, but must be a umask that leaves the owner all rights. "
            "Use 027 to let the group read new files, or 022 to let everybody."
        )
    os.umask(int(text, 8))
