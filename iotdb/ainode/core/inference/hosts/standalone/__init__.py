"""The node on its own, for where stock AINode cannot be imported."""
