"""`ainode-batching run`: one statement, slice by slice, for a fleet of any size.

A *job* is a statement together with the devices that it is for. A *run* takes the job through all
those devices as of one *instant*, which is the value of {now}. A *start* is one process that works
on a run, so a run that was resumed has several. A *slice* is the devices of one SQL statement, and
its *tally* is the node's account of what became of their series. Start reading at `command.py`.
"""
