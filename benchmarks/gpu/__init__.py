"""Checks and times the GPU back end, offline and with random weights. docs/gpus.md describes it."""
