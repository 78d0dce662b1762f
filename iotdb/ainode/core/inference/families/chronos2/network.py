from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Kernels
from ...nn.launch import Forward, Inputs, Network, Work
from ...nn.scaling import cut_patches, moments
from ..patch_mlp import PatchMlp
from .encoder import Encoder, UnivariateTokens
from .facts import Chronos2Facts
from .rows import dummy_inputs

_SCALE_OF_A_CONSTANT = 1e-5


class Chronos2Network(Network):
    """From `Rows` to [output tokens, the model's levels, patch], in the inputs' own units."""

    def __init__(self, facts: Chronos2Facts, checkpoint: Checkpoint) -> None:
        own, self._patch = checkpoint.config["chronos_config"], facts.patch_points
        self._time_scale = own.get("time_encoding_scale") or own["context_length"]
        self._arcsinh = own.get("use_arcsinh", False)
        self._embed = PatchMlp(
            checkpoint, "input_patch_embedding", "relu", checkpoint.kernels, sparse=True
        )
        self._register = checkpoint["shared.weight"][1:2]
        self._encoder = Encoder(checkpoint)
        self._head = PatchMlp(checkpoint, "output_patch_embedding", "relu", Kernels())

    def forward(self, inputs: Inputs, work: Work) -> Forward:
        rows, offsets = inputs["rows"], inputs["offsets"][:, None]
        patches = cut_patches(inputs, self._patch)
        context = patches.masked_fill(offsets >= 0, torch.nan)
        count, level, squares = moments(context, rows, len(inputs["lengths"]))
        scale = (squares / count).sqrt_().masked_fill_(squares == 0, _SCALE_OF_A_CONSTANT)
        level, scale = level[rows, None], scale.masked_fill_(count == 0, 1)[rows, None]

        hidden = self._embed(self._features((patches - level) / scale, patches.isnan(), offsets))
        hidden = torch.where(offsets == 0, self._register, hidden)
        final = yield from self._encoder.run(hidden, inputs, cast(UnivariateTokens, work.variant))

        predicted, kept = self._head(final).double(), inputs["kept"]
        predicted = predicted.sinh_() if self._arcsinh else predicted
        return [predicted.mul_(scale[kept]).add_(level[kept]).view(len(kept), -1, self._patch)]

    def dummy_inputs(self) -> Iterable[Work]:
        return dummy_inputs(self._patch)

    def _features(self, scaled: Tensor, missing: Tensor, offsets: Tensor) -> Tensor:
        """Each token's times, values and mask."""
        firsts = (offsets - (offsets > 0).long()) * self._patch
        times = (firsts + torch.arange(self._patch, device=firsts.device)) / self._time_scale
        values = (scaled.asinh_() if self._arcsinh else scaled).float().masked_fill_(missing, 0)
        return torch.cat([times, values, (~missing).float()], dim=1)
