"""What pools share: a device's memory, its cores and its time."""
