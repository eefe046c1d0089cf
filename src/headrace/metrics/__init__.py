"""What an engine has done: counted in the front, and shown to Prometheus and in the log."""
