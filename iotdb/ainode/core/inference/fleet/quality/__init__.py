"""Checks of the data, and the status and notes of each series."""
