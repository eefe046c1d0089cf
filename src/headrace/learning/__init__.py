"""Classifiers that learn from labelled examples: an encoder's vectors, a head on them, and a calibrated confidence."""
