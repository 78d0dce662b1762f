"""Kernels for the CPU, which Numba compiles for the processor at hand.

They cover the matrix products, the norms and attention. Most of a large pass is dense products,
which run near the processor's peak, so only a narrower arithmetic could make it much faster.
A lone request is bound by reading the weights from memory.

Compiling takes some seconds at the first load. The result is kept in the user's cache folder, or
in `NUMBA_CACHE_DIR`.
"""
