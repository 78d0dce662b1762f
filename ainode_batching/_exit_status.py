"""The exit statuses of the commands. docs/user-guide/running-a-job.md has those of `run`."""

SUCCESS = 0
CHECK_FAILED = 1
"""For a run: it has ended, but too many series failed or its report could not be written."""
CANNOT_START = 2
UNFINISHED = 3
ALREADY_RUNNING = 4
INTERRUPTED = 130
