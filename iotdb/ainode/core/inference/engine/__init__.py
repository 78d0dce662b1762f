"""Queues, devices and pools. docs/architecture.md says which of them owns what.

The node's side runs on one event loop and never blocks, so bounds and timeouts act while a model
is busy. The pool's side is in `worker`.
"""
