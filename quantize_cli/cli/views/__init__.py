"""Results as lines of text. Nothing here imports rich, whose import costs more than a small job."""
