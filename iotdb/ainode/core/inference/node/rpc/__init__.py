"""The RPC server, its limits on connections and memory, and TLS."""
