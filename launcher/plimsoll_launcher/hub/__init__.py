"""Gets a model from a folder or the Hugging Face Hub, and reads its tokenizer and chat template."""
