from __future__ import annotations

from torch import Tensor

from ..nn.checkpoint import Checkpoint
from ..nn.kernels import Activation, Kernels

_FLOAT32 = Kernels()


class PatchMlp:
    """The residual two-layer network that maps patches to tokens, or tokens to patches.

    Several models name its weights alike. `kernels` computes its second layer; the rest is float32.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        activation: Activation,
        kernels: Kernels,
        sparse: bool = False,
    ) -> None:
        self._hidden = checkpoint.float32_linear(f"{name}.hidden_layer", bias=True)
        self._activation, self._kernels = activation, kernels
        linear = kernels.linear_after_relu if sparse else kernels.linear
        self._output = linear(*checkpoint.layer(f"{name}.output_layer", bias=True))
        self._residual = checkpoint.float32_linear(f"{name}.residual_layer", bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        inner = self._kernels.operand(_FLOAT32.activate(self._hidden, x, self._activation))
        return self._kernels.project(self._output, inner).add_(self._residual(x))
