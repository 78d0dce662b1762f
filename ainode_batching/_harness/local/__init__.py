"""Nodes and clusters on loopback, for the demo, the benchmark and the tests."""
