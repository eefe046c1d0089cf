"""Architectures: each is a function from a checkpoint to a list of coarse operations."""
