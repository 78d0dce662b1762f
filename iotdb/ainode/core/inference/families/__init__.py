"""One folder for each model. The node imports each for its `FAMILIES`, without torch."""
