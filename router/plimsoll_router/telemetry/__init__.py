"""Metrics, traces and the log of requests. It is told what has happened, and asks nobody."""
