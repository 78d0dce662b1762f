"""Runs IoTDB's two statements and then a fleet's job in a real IoTDB, and checks the answers."""
