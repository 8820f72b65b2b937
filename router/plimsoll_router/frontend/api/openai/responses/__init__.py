"""OpenAI's Responses API. It stores nothing, so each request has the whole conversation."""
