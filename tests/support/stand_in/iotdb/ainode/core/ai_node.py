"""Its presence is how the node knows that stock AINode is installed."""
