"""`plimsoll plan`, and the limits and the estimate of memory that it shares with `serve`."""
