"""Forecasts a generated fleet through a real IoTDB, and checks the answers."""
