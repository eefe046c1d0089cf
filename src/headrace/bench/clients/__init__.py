"""One client for each protocol: sends a job as a stream, and notes what comes back."""
