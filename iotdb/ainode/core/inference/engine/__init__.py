"""Admission, pools, timeouts and supervision.

The node's side runs on one event loop and never blocks, so bounds and timeouts act while a model
is busy. The pool's side is in `worker`.
"""
