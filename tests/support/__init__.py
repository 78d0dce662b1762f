"""Fakes and helpers that several test files share."""

import ainode_batching  # noqa: F401  (joins our packages to `iotdb`)
