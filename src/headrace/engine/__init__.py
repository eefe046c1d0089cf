"""The engine: a process of its own that turns token ids into token ids."""
