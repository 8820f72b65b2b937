"""Any other decoder: transformers runs it, with the back end's attention in place of its own."""
