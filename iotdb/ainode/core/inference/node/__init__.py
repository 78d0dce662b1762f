"""The node's own process: the RPC server, its calls, and its place in the cluster."""
