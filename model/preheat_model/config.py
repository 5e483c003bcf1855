"""The model types whose embeddings are untied unless their config says otherwise."""

ARCHITECTURES = ("llama", "qwen2", "qwen3")
