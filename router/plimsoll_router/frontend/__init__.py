"""The front end's process: connections, APIs and all text. What a client can make slow is here."""
