"""The node's loop. It never blocks, so bounds and timeouts act while a model is busy.

Each folder knows only those before it: tickets, queue, pools, devices, deployments.
"""
