"""The node inside stock AINode. Only this package imports AINode's own modules."""
