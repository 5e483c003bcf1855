"""The model: checkpoints, text, sampling, the decoder and its kernels. Knows no HTTP, tenant or money."""
