"""The `headrace` command. A subcommand imports what it needs only when it runs."""
