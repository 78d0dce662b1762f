"""What runs inside a pool's process."""
