"""The public gRPC API, `fmaas.GenerationService`."""
