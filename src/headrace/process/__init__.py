"""The engine's process as the front sees it: starting it, talking to it, and replacing it."""
