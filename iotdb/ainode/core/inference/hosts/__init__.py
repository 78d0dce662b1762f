"""The two ways to run the node: inside stock AINode, or standalone. Each opens a store."""
