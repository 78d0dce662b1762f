"""All that serves one model, and the boundary for its failures."""
