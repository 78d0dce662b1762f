"""The command, with little patience for a stall, and a scheduler that causes one."""

import time
from pathlib import Path

from ainode_batching import cli
from iotdb.ainode.core.inference.scheduler import FifoScheduler
from iotdb.ainode.core.inference.telemetry import health


class BlocksAtTheGate(FifoScheduler):
    def add(self, job):
        while Path("gate").exists():
            time.sleep(0.01)
        super().add(job)


if __name__ == "__main__":
    health._STALLED_AFTER_S = 1
    cli.main()
