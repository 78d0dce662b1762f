"""Our own forward passes over the checkpoints' weights: tokens side by side, and no padding.

The networks run in float32. Statistics, feedback and answers are float64.
"""
