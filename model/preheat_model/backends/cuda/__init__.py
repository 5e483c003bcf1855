"""The CUDA back end: Triton kernels around cuBLAS and cuDNN, with small steps replayed as CUDA graphs."""
