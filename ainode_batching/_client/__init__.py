"""What is behind `ainode_batching.client`."""
