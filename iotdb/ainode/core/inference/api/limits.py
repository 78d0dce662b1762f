"""Fixed limits, set well above what IoTDB sends. The manual's overload page lists them."""

MAX_FRAME_BYTES = 32 * 1024**2
MAX_POINTS = 1_000_000
MAX_TARGETS = 512
MAX_VALUES = 4_000_000
MAX_SAMPLES = 1_000
MAX_OPTIONS = 64
MAX_OPTION_CHARS = 1_024
MAX_CONNECTIONS = 4_096
