"""The reference pipelines of our families. Only pools import these."""
