"""Choosing among labels by their probabilities under a chat model."""
