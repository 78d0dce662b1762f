"""The command, with a small limit on calls' memory and little patience for a stalled reader."""

from ainode_batching import cli
from iotdb.ainode.core.inference.node import memory

LIMIT_BYTES = 192 * 1024**2

if __name__ == "__main__":
    memory.MAX_OPEN_BYTES, memory.READER_PATIENCE_S = LIMIT_BYTES, 1
    cli.main()
