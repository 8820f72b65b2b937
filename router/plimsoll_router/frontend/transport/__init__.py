"""The HTTP and gRPC servers: connections, bodies and keys. They know no API."""
