"""What the node does before it serves: read its settings, open its logs, lock its folders."""
