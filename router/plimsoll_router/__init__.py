"""The front end and the router, which run as two processes, and the code that they share."""
