"""GGUF files, as llama.cpp and Ollama use them."""
