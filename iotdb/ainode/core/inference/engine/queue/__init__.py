"""What one model has waiting: its bounds, its scheduler, and how long it takes to drain."""
