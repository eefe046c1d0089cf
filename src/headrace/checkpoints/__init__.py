"""Finds checkpoints and reads every format into one weight form. This file imports nothing, to stay light."""
