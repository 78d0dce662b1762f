"""What the node knows about every model that is built on this encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...api import Request, Series
from ...api.limits import MAX_POINTS
from ...api.options import Reader, split_list, whole_number
from ...nn.facts import FLOAT_BYTES
from ..padding import pad_to_longest
from ..quantiles import QuantileFacts

_DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass(frozen=True, kw_only=True)
class EncoderFacts(QuantileFacts):
    """The facts of a model that predicts many output patches in one pass.

    Leading gaps change nothing, so inputs may be padded. The number of output patches changes every
    point, so a shorter horizon's answer is not the start of a longer one's.
    """

    takes_covariates: bool = True
    max_output_patches: int

    @staticmethod
    def read_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that every such model's config gives in the same way."""
        forecasting = config["chronos_config"]
        return {
            "patch_points": forecasting["input_patch_size"],
            "layers": config["num_layers"],
            "width": config["d_model"],
            "heads": config["num_heads"],
            "token_bytes": FLOAT_BYTES * (10 * config["d_model"] + 2 * config["d_ff"]),
            "context_points": forecasting["context_length"],
            "max_output_patches": forecasting.get("max_output_patches", 1),
            "quantiles": tuple(forecasting["quantiles"]),
        }

    @staticmethod
    def patch_requirements(config: Mapping[str, Any]) -> dict[str, bool]:
        """Map each thing that the executor needs of the patches to whether the config has it."""
        forecasting = config["chronos_config"]
        patch = forecasting["input_patch_size"]
        return {
            "patches that do not overlap": forecasting["input_patch_stride"] == patch,
            "equal input and output patches": forecasting["output_patch_size"] == patch,
        }

    @property
    def special_tokens(self) -> int:
        """How many tokens of a row are not patches."""
        return 1

    def option_readers(self) -> Mapping[str, Reader]:
        return {
            **super().option_readers(),
            "max_output_patches": whole_number(1, 1024),
            "unrolled_quantiles": self._read_quantiles,
            # This option does not change a lone request's answer, so it is not passed on.
            "batch_size": validate_only(whole_number(1, MAX_POINTS)),
        }

    def path_levels(self, options: Mapping[str, Any]) -> tuple[float, ...]:
        """Return the levels that are each continued as a separate series after the first pass."""
        return tuple(options.get("unrolled_quantiles", _DECILES))

    def output_patch_limit(self, options: Mapping[str, Any]) -> int:
        """Return how many patches one pass may predict."""
        return options.get("max_output_patches", self.max_output_patches)

    def output_patches(self, horizon: int, options: Mapping[str, Any]) -> list[int]:
        """Return how many patches each pass predicts."""
        limit = self.output_patch_limit(options)
        whole_passes, rest = divmod(self.patches(horizon), limit)
        return [limit] * whole_passes + ([rest] if rest else [])

    def passes(self, request: Request) -> tuple[int, ...]:
        return self._passes(request.columns, request.points, request.horizon, request.options)

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        return pad_to_longest(inputs)

    def _passes(
        self, first_rows: int, points: int, horizon: int, options: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """Return the tokens of each pass. After the first, every row runs once for each path."""
        tokens_by_pass = []
        rows = first_rows
        for outputs in self.output_patches(horizon, options):
            tokens_by_pass.append(rows * (self.patches(points) + self.special_tokens + outputs))
            points = min(points + outputs * self.patch_points, self.context_points)
            rows = first_rows * len(self.path_levels(options))
        return tuple(tokens_by_pass)

    def _read_quantiles(self, text: str) -> tuple[float, ...]:
        try:
            levels = tuple(map(float, split_list(text)))
        except ValueError:
            levels = ()
        if not levels or list(levels) != sorted(set(levels) & set(self.quantiles)):
            raise ValueError(f"a rising list, such as 0.1;0.5;0.9, out of {self.quantiles}")
        return levels


def validate_only(read: Reader) -> Reader:
    """Return a reader for an option that must be valid, but is not passed on to the model."""

    def check(text: str) -> None:
        read(text)

    return check
