"""Time zones, time grids, and inferring a step, a monthly rule or a weekly schedule."""
