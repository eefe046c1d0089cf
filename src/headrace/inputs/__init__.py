"""What a request gives, checked and put in the engine's terms: prompts, texts to pool and sampling parameters."""
