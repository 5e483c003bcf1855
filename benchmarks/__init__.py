"""Timings through HTTP, of Preheat and of any other OpenAI-compatible server."""
