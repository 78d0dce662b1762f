"""Runs fleet calls between the RPC server and the engine."""
