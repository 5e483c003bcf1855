"""The CPU back end: Numba kernels whose results do not depend on the batch or on the number of threads."""
