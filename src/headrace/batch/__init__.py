"""OpenAI's batch files, run through the server's own routes with no socket."""
