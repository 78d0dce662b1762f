from __future__ import annotations

from torch import Tensor

from .checkpoint import Checkpoint


class PatchMlp:
    """The residual two-layer network that maps patches to tokens, or tokens to patches."""

    def __init__(self, checkpoint: Checkpoint, name: str, activation: str) -> None:
        self._hidden = getattr(checkpoint.linear(f"{name}.hidden_layer", bias=True), activation)
        self._output = checkpoint.linear(f"{name}.output_layer", bias=True)
        self._residual = checkpoint.linear(f"{name}.residual_layer", bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._output.plus(self._hidden(x), self._residual(x))
