"""GGUF files, as llama.cpp writes them: what their headers say about a model. Nothing here needs torch."""
