"""`AsyncLLM` and `LLM`: the one door to the engine."""
