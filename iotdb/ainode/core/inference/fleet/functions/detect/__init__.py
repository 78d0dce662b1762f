"""`fleet_detect`, which finds anomalies. docs/user-guide/anomalies.md is its manual.

- `history.py` reads each series from its grid, and `stack.py` puts similar ones on one timeline.
- `baseline.py` scores a stack without a model, and `calibration.py` sets each measure's limit.
  The baseline takes out the effect of the covariates (`regression.py`), finds the usual value for
  each time (`profile.py`), and measures the distance from it (`measures.py`, `stretches.py`).
- `second_opinion.py` asks the model for the windows that the returned rows depend on.
- `judgement.py` and `events.py` combine the two, raise the alarms and build the rows.

These words recur:

- A score is a measure divided by its limit. A value is odd if its score reaches the threshold,
  which is 1 by default. An alarm is raised at the first odd value of an event.
- A measure's width is how many values it combines. A sudden measure combines a few, and a lasting
  one many.
- A day's like days are the earlier working days if it is one, and otherwise the earlier days off.
- The doubt is how far the estimated effect of the covariates may be wrong.
- A tick is a sensor's resolution (`resolution.py`), and here not a unit of time.

Blocks and windows are counted from 1970, never from `since` or the data's end. That keeps a row's
score the same in every call.
"""

from .function import FleetDetect

FUNCTION = FleetDetect
