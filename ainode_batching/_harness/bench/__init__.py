"""`ainode-batching bench`."""
