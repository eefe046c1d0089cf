"""Triton Inference Server with its vLLM back end: its routes and RPCs, and a back end to run inside it."""
