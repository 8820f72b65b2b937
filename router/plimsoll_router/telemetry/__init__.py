"""What the router tells its operators."""
