"""Structured output: which tokens a schema, pattern or grammar allows next."""
