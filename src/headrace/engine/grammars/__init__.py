"""Constrained output: from a request's constraint, by way of a trial in another process, to a mask for each token."""
