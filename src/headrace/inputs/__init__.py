"""What callers give, checked and put in the engine's terms: settings, prompts and sampling parameters."""
