"""The fleet call: many untidy series in, their forecasts out. Arrays only, with no I/O."""
