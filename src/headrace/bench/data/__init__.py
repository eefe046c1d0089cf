"""Where jobs come from: people's files, and shapes that need none."""
