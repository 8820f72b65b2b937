"""The KV cache's pool of pages, and the profiling and arithmetic that decide its size."""
