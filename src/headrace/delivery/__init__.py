"""From the engine's steps to each request's reader."""
