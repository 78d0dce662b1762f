"""The node as a member of an IoTDB cluster."""
