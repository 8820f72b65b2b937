"""The grammar of a whole reply: reasoning, then content or tool calls, in the model's format."""
