"""The properties file and a resource probe become one frozen Settings."""
