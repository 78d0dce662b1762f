"""The entry point of a pool's process."""

import sys

from iotdb.ainode.core.inference.worker.main import main

if __name__ == "__main__":
    main(int(sys.argv[1]))
