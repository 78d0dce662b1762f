"""One folder for each model, and what several of them share.

The node imports each folder for its `FAMILIES`, without torch. Nothing else lists them.
"""
