"""A package, so that its node gives up its place in the cluster after its last test."""
