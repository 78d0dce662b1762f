"""AINode's RPC service on the wire."""
