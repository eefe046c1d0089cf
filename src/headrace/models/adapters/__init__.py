"""Fits a stored adapter to a model, whichever format each of them has."""
