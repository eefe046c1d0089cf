"""JSON schemas, rewritten into what llguidance enforces. Whatever is left out on the way is named."""
