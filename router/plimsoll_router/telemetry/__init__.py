"""Metrics, traces and the log of requests. The front end reports events to it."""
