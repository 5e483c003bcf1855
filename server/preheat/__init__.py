"""An OpenAI-compatible LLM server that never computes a prompt twice and gives a receipt for every request."""
