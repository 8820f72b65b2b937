"""Validation, and a request's life from its acceptance to its last event."""
