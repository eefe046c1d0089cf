"""What families share in reading a checkpoint: settings, weights, RoPE, and the usual parts of a decoder."""
