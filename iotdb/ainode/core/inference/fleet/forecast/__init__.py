"""Cuts resampled series into windows for a model, and collects, blends and scores its answers.

Start reading at `forecaster.py`, which runs one model, and then `panel.py`, which runs several.

The code handles many series at once, so most arrays hold all of them end to end along the last
axis, and a docstring gives an array's shape as [targets, windows]. These words recur:

- A window is one input for a model. A series has one, or in a backtest several.
- A series' id is its number in the frame. A member is its index in one `Resampled` batch.
  The members of a blend, however, are its models.
- A position is an index along the steps of such a batch.
- A row is a row of the `WindowTable`, which has one for each step that the caller asked for.
"""
