"""Wire protocols over `AsyncLLM`, one folder each, and what they share."""
