"""The fleet call: many series in, their forecasts out. Arrays only, with no I/O."""
