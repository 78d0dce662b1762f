"""Kernels for the CPU, which Numba compiles for the processor at hand."""
