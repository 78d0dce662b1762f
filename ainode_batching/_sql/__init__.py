"""The SQL table function `fleet_forecast`: its Java source, and what builds and registers it."""
