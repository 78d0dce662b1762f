"""`ainode-batching run`: one statement, slice by slice, for a fleet of any size."""
