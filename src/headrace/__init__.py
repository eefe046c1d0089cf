"""headrace: an LLM inference server whose throughput holds under concurrency."""
