"""Each model's rules. A module here that has `FAMILIES` adds them, so none may import torch."""
