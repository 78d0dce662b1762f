"""Devices on other machines. Only the relay, a child process, imports Ray."""
