"""Every decision and all text: the APIs, tokenizing, admission, the block ledger, step plans."""
