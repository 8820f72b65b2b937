"""Shows the progress of startup, on a terminal or in the log."""
