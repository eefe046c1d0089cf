"""What makes a model embed, classify or rerank: its heads, its modules, and the settings that outrank them."""
