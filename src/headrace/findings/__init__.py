"""From measurements to plain words: what bounds a server, and what to change."""
