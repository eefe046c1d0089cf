"""Folders of safetensors files, plain or quantised."""
