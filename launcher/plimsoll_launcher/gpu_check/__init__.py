"""`make gpu-check`: all that only a real GPU can show, with nothing to download."""
