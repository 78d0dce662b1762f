class FleetError(Exception):
    """The whole call failed. A single series that fails has its reason in `status` instead."""

    __module__ = "ainode_batching.client"


class FleetWarning(UserWarning):
    """The call went as asked, but some data may mean something else. It is raised once a call."""

    __module__ = "ainode_batching.client"
