"""Speculation: a stream's step also computes guesses at its next tokens, and keeps those that were right."""
