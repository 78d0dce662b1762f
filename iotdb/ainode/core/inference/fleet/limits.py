"""Fixed limits of the fleet call. The manual's fleet reference lists them."""

from ..api import InvalidRequest
from ..api.limits import MAX_FRAME_BYTES

MAX_SERIES = 4_096
MAX_ROWS = 1_000_000
MAX_INPUT_VALUES = 4_000_000
MAX_INPUT_BYTES = MAX_FRAME_BYTES - 256 * 1024
"""The rest is for the RPC's own fields."""
MAX_REPLY_VALUES = 4_000_000
MAX_VALUES_OF_UNKNOWN_REPLY = 1_000_000
"""With `horizon`, unless one series has more. A frame reserves all of it, so it is smaller."""
MAX_COLUMNS = 512
MAX_CATEGORIES = 10_000
"""The different values of a text covariate in one series."""
MAX_QUANTILES = 32
MAX_BACKTEST = 1_000
MAX_GRID_VALUES = 4_000_000
"""Of one series on its grid."""
MAX_OPEN_BYTES = 1024**3
"""Of all the frames that a node is working on."""
CONTEXT_STEPS = 2_880
"""What a forecast reads by default, as in IoTDB's FORECAST."""
HISTORY_STEPS = 100_000
"""What is read of a series to scale its errors, or to judge it."""
MAX_MODELS = 16

# Together these keep every difference of two times inside an int64.
MAX_TIME = 4 * 10**18
MAX_STEP = 5 * 10**17


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequest(f"The fleet call has {count:,} {what}; the limit is {limit:,}.")
