"""Decoders of no family here: transformers runs them, with Plimsoll's paged attention."""
