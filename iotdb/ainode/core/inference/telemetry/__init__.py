"""The engine's events, as Prometheus metrics, IoTDB series and a periodic log line."""
