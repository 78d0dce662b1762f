"""Batchers as a user might write them."""

from iotdb.ainode.core.inference.batching.through_pipeline import ExactBatcher


class TakesRanges(ExactBatcher):
    """Takes whole arrays as `packed` does, but runs the model's own pipeline."""

    takes_ranges = True
