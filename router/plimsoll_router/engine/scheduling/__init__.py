"""Plain Python with no I/O and no clock: events go in, and step plans come out."""
