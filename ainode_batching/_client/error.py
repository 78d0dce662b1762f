class FleetError(Exception):
    """The whole call failed. A single series that fails has its reason in `status` instead."""

    __module__ = "ainode_batching.client"
