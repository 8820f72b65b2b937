"""What a model is, from its `config.json`: layers, weights, caches and bytes. Never loads torch."""
