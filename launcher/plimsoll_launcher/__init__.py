"""The `plimsoll` command: settings, model download, and supervision of the other processes."""
