"""IoTDB's own statements: FORECAST, CALL INFERENCE, CLASSIFY and the `forecast` UDTF."""
