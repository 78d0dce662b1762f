from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def forecast_with_own_noise(
    pipeline: Any, prepared: Any, arguments: Mapping[str, Any], seeds: Sequence[int]
) -> Any:
    """Sundial draws one block of noise for the whole batch; give each request its own stream."""
    flow = pipeline.model.flow_loss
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
        return pipeline.forecast(prepared, **arguments)
    finally:
        del flow.sample
