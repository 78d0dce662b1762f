"""One model on one device: its process, its steps, and how large they may be."""
