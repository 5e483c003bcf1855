"""The CUDA back end: Triton kernels around cuBLAS, with decoding steps replayed as CUDA graphs."""
