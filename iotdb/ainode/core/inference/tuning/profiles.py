from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    window_ms: int
    deadline_ms: int
    bucket_patches: int
    padding_limit: float
    max_predicted_wait_ms: int
    short_first_ms: int = 0


PROFILES = {
    "latency": Profile(5, 200, 1, 0.10, 5_000, short_first_ms=1_500),
    "balanced": Profile(15, 500, 2, 0.25, 20_000),
    "throughput": Profile(40, 1_500, 4, 0.40, 45_000),
}
