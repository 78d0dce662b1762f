"""Our own forward passes over the checkpoints' weights: tokens side by side, and no padding.

An executor lays a pass out as flat arrays, and its network computes on them through `Kernels`.
The networks are float32 unless accelerated. Statistics, feedback and answers are float64.
"""
