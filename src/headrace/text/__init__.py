"""Between text and token ids: chat templates, tokenising, incremental decoding and stop strings."""
