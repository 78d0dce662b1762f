"""What each model accepts and which requests may share its forward pass. Free of torch."""
