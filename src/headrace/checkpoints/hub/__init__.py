"""Models on the Hugging Face hub, and their copies in its cache."""
