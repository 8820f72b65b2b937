"""The completions and chat APIs of OpenAI."""
