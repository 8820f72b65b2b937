"""Builds one rank's model from a spec: a decoder of Plimsoll's layers, or the fallback."""
