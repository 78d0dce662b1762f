"""The two stock pipelines that need help to run several requests in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch


def forecast_stacked(toto: Any, prepared: Sequence[Any], arguments: Mapping[str, Any]) -> list[Any]:
    """Toto's pipeline loops over its inputs, but its forecaster takes a leading batch axis."""
    stacked = {
        name: torch.stack([getattr(item, name) for item in prepared])
        for name, value in prepared[0]._asdict().items()
        if isinstance(value, torch.Tensor)
    }
    return list(toto.forecast([prepared[0]._replace(**stacked)], **arguments)[0])


@contextmanager
def draw_per_request(flow: Any, seeds: Sequence[int]) -> Iterator[None]:
    """Sundial draws one block of noise for the whole batch; give each request its own stream."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def sample(conditions: torch.Tensor, num_samples: int = 1) -> torch.Tensor:
        shape, steps = (num_samples, flow.in_channels), flow.num_sampling_steps
        noise = torch.cat([torch.randn(shape, generator=each) for each in generators])
        paths = noise = noise.to(conditions.device)
        conditions = conditions.repeat_interleave(num_samples, dim=0)
        for time in torch.arange(steps, device=noise.device) / steps * 1000:
            paths = paths + (flow.net(paths, time.expand(len(paths)), conditions) - noise) / steps
        return paths.view(len(generators), *shape)

    flow.sample = sample
    try:
        yield
    finally:
        del flow.sample
