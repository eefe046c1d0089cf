"""Checks and times the GPU back end, offline and with random weights. docs/scaling.md describes it."""
