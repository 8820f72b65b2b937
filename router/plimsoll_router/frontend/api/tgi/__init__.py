"""The HTTP API of text-generation-inference."""
