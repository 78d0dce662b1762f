"""The relay between the node and Ray, and the actors that it runs on other machines."""
