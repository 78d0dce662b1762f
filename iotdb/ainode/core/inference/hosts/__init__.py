"""The RPC server, and the two ways to run it: inside stock AINode, or standalone."""
