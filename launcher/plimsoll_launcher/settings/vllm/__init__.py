"""vLLM's command line: `table` says what each flag becomes, and the other modules apply it."""
