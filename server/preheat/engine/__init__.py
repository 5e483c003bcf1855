"""The worker process that runs the model, and the client through which the API process talks to it."""
