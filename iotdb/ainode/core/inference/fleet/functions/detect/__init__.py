"""`fleet_detect`. docs/user-guide/anomalies.md is its manual."""

from .function import FleetDetect

FUNCTION = FleetDetect
