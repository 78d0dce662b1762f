"""Turns the rows of regular and irregular series into one value for each step of a time grid."""
